"""`KVCacheManager`: the serving calls, and on top of them control over what stays cached."""

from collections.abc import Callable, Iterable, Sequence
from inspect import isawaitable, isgenerator
from itertools import zip_longest

from kvstate.errors import InvalidArgument, InvalidSequence
from kvstate.manager import branching, dropping, pinning
from kvstate.manager.arguments import (
    Tokens,
    check_duration,
    check_list,
    check_media,
    check_scope,
    pack_prompt,
    pack_tokens,
)
from kvstate.manager.hits import find_hit
from kvstate.manager.reservations import check_room, refuse
from kvstate.manager.sequence import Hold, Pin, SequenceHandle, running_of
from kvstate.manager.serving import ServingCalls
from kvstate.model import Media, ReuseScope, unpack_tokens
from kvstate.model.terms import TOKEN_BYTES


class KVCacheManager(ServingCalls):
    """Manages one paged KV cache. One thread drives it, and a refused call changes nothing."""

    def release_subtree(
        self, prefix: Tokens, scope: ReuseScope | None = None, *, media: Iterable[Media] = ()
    ) -> int:
        """Drop the block that completes `prefix` and all below it; for no tokens, the whole scope.

        Returns the number of blocks dropped. Sequences that begin with the prefix run on, but store
        nothing more.
        """
        packed, chosen = pack_tokens(prefix, self.config.max_tokens), check_scope(scope)
        items = check_media(media, packed)
        with self._journal:
            if packed:
                return dropping.drop_prefix(self._core, chosen, packed, items)
            return dropping.drop_scopes(self._core, lambda other: other == chosen, "drop")

    def release_scopes(self, *, lora: str | None = None, salt: str | None = None) -> int:
        """Drop all of one adapter, whatever the salt, or all of one salt, whatever the adapter."""
        if (lora is None) == (salt is None):
            raise InvalidArgument("give either lora or salt; for one scope, use release_subtree")
        wanted = ReuseScope(lora, salt)

        def chosen(scope: ReuseScope) -> bool:
            return scope.salt == wanted.salt if wanted.lora is None else scope.lora == wanted.lora

        with self._journal:
            return dropping.drop_scopes(self._core, chosen, "drop")

    def clear(self) -> int:
        """Drop everything, as for new weights. Running sequences go on, but store nothing more."""
        with self._journal:
            return dropping.drop_scopes(self._core, lambda scope: True, "clear")

    @property
    def pins(self) -> tuple[Pin, ...]:
        """The pins, oldest first."""
        return tuple(self._core.pins.values())

    def pin(
        self,
        tokens: Tokens,
        scope: ReuseScope | None = None,
        *,
        media: Iterable[Media] = (),
        name: str | None = None,
        duration: float | None = None,
    ) -> Pin:
        """Keep as much of `tokens` as is cached on the device, for `duration` seconds if given."""
        core, packed = self._core, pack_prompt(tokens, self.config.max_tokens)
        scope, items, duration = (
            check_scope(scope),
            check_media(media, packed),
            check_duration(duration),
        )
        self.expire()
        name = None if name is None else pinning.check_names(core, [name])[0]
        with self._journal:
            hit = find_hit(core, scope, packed, items, len(packed) // TOKEN_BYTES)
            if not hit.num_tokens:
                raise InvalidArgument("none of these tokens are cached; use pin_prompts instead")
            pinning.check_budget(core, hit)
            return pinning.place(core, (scope, items, packed), name, duration)

    def pin_prompts(
        self,
        prompts: Iterable[Tokens],
        prefill: Callable[[SequenceHandle], object],
        scope: ReuseScope | None = None,
        *,
        names: Sequence[str] | None = None,
        duration: float | None = None,
        chunk_tokens: int | None = None,
    ) -> list[Pin]:
        """Compute and pin each prompt. `prefill` writes the KV of a sequence's uncommitted tokens.

        With `chunk_tokens` it is called for each chunk. The budget is checked before any work.
        If a prompt fails, none of them stays pinned.
        """
        scope, duration = check_scope(scope), check_duration(duration)
        if not callable(prefill):
            raise InvalidArgument(f"prefill must be a callable, not {type(prefill).__name__}")
        prompts = check_list("prompts", prompts)
        names = None if names is None else check_list("names", names)
        prefixes: list[pinning.Prefix]
        prefixes = [(scope, (), pack_prompt(prompt, self.config.max_tokens)) for prompt in prompts]
        if names is not None and len(names) != len(prefixes):
            raise InvalidArgument(f"there are {len(prefixes)} prompts but {len(names)} names")
        least = TOKEN_BYTES if self.config.partial_reuse else self._core.block_bytes
        if any(len(packed) < least for _, _, packed in prefixes):
            raise InvalidArgument("without partial reuse, a prompt must fill a block to be pinned")
        self.expire()
        names = pinning.check_names(self._core, names or ())
        pinning.check_estimate(self._core, prefixes)
        placed: list[Pin] = []
        try:
            for prefix, name in zip_longest(prefixes, names):
                self._compute(unpack_tokens(prefix[2]), scope, prefill, name, chunk_tokens)
                with self._journal:  # releasing evicts nothing, so all of it is still there
                    placed.append(pinning.place(self._core, prefix, name, duration))
            pinning.check_budget(self._core)
        except BaseException:
            for pin in placed:
                self.unpin(pin)
            raise
        return placed

    def unpin(self, pin: Pin | str) -> bool:
        """Remove a pin, given or named. Returns False if it had ended already."""
        found = self._core.pins.get(pin) if isinstance(pin, str) else pin
        return found is not None and self._end(found, Pin)

    def hold(self, sequence: SequenceHandle) -> Hold:
        """Keep the sequence's present blocks in place for a transfer, even if it is aborted."""
        core, running = self._core, self._running(sequence)
        with self._journal:
            for group in core.groups if running.reservation is not None else ():
                table = running.holder.tables[group.index]
                if refusal := check_room(core, group, 0, [table.blocks[table.first :]]):
                    raise refuse(core, refusal)
            return Hold(branching.fork(core, running, "hold"))

    def release_hold(self, hold: Hold) -> bool:
        """End a hold, completed or given up. Returns False if it had ended already."""
        return self._end(hold, Hold)

    def _end(self, holder: Pin | Hold, kind: type[Pin | Hold]) -> bool:
        if not isinstance(holder, kind):
            raise InvalidSequence(f"expected a {kind.__name__}, not {holder!r:.60}")
        running = running_of(holder)
        if running.finished:
            return False
        if self._core.running.get(running.id) is not running:
            raise InvalidSequence(f"{holder!r} belongs to another manager; use that one")
        with self._journal:
            branching.finish(self._core, running, "release")
        return True

    def _compute(
        self,
        tokens: list[int],
        scope: ReuseScope,
        prefill: Callable[[SequenceHandle], object],
        name: str | None,
        chunk: int | None,
    ) -> None:
        sequence = self.admit(tokens, scope, request_id=name, chunk_tokens=chunk, counted=False)
        try:
            while sequence.num_committed_tokens < len(tokens):
                if chunk and (done := sequence.num_committed_tokens) == sequence.num_tokens:
                    self.extend(sequence, tokens[done : done + chunk])
                result = prefill(sequence)
                if isawaitable(result) or isgenerator(result):
                    getattr(result, "close", lambda: None)()
                    raise InvalidArgument("prefill must have written the KV when it returns")
                self.commit(sequence)
        finally:
            if not sequence.is_released:
                self.release(sequence)
