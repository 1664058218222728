"""`kvstate demo`: a real model answers searches from a cached catalogue."""

import os
import shlex
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from kvstate.cli.output import EXIT_FAULT, EXIT_USAGE, JsonFlag, print_json, print_table, say, warn
from kvstate.errors import InvalidArgument

if TYPE_CHECKING:
    from kvstate.demo.comparison import Outcome

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_BEAMS = 64


def register(app: typer.Typer) -> None:
    app.command()(demo)


def demo(
    model: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="A model on the Hugging Face Hub, a folder, or 'tiny' (random, no network).",
        ),
    ] = DEFAULT_MODEL,
    beams: Annotated[
        int, typer.Option(metavar="N", min=1, max=MAX_BEAMS, help="Beam width; 1 is greedy.")
    ] = 1,
    log: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep the event log in this new file.")
    ] = None,
    store: Annotated[
        str | None,
        typer.Option(
            metavar="FOLDER_OR_URL",
            help="Keep the catalogue in a folder, or at valkey:// or s3://, for the next run.",
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Answer searches from a cached catalogue, and compare with plain transformers.

    It exits with 1 unless the outputs are the same and the log rebuilds the tree.

    The speedup is plain transformers' time to the first token, divided by kvstate's.

    torch gets half of the cores, unless OMP_NUM_THREADS is set.
    """
    if log is not None:
        _check_log(log)
    # Read when torch loads. Its threads spin while they wait, so with one on every core any other
    # process stalls them all, and the timings mean nothing.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // 2)))
    try:
        import kvstate.adapters.transformers  # noqa: F401 - its error names the extra to install
    except ModuleNotFoundError as error:
        warn(f"error: {error}")
        raise typer.Exit(EXIT_USAGE) from None
    from kvstate.demo.comparison import run_demo
    from kvstate.demo.models import load
    from kvstate.stores.backends import open_store

    place = None if store is None else open_store(store)
    warn(f"Loading {model}")
    text_model = load(model)
    with TemporaryDirectory(prefix="kvstate-") as folder:
        outcome = run_demo(
            text_model,
            beams=beams,
            log=log or Path(folder, "demo.kvlog"),
            progress=warn,
            store=place,
        )
    if place is not None and not outcome.catalogue_is_saved:
        warn(f"warning: the catalogue could not be saved to {place.name}")
    if as_json:
        totals = ("identical", "prompt_tokens", "reused_tokens", "store_tokens", "speedup")
        summary = {name: getattr(outcome, name) for name in totals}
        print_json({"model": model, "beams": beams, **summary, **asdict(outcome)})
    else:
        _print(outcome, beams, log, has_store=place is not None)
    if not (outcome.identical and outcome.log_rebuilds_tree):
        raise typer.Exit(EXIT_FAULT)


def _check_log(log: Path) -> None:
    """Before the model is downloaded."""
    if os.path.lexists(log):
        raise InvalidArgument(f"{log} exists already; remove it or give --log another name")
    if not log.parent.is_dir():
        raise InvalidArgument(f"cannot write {log}: there is no folder {log.parent}")


def _print(outcome: "Outcome", beams: int, log: Path | None, *, has_store: bool) -> None:
    say()
    for answer in outcome.answers:
        say(answer.query)
        say(f"    {answer.text}")
    say()
    print_table(
        ("product", "tokens reused", "first token, plain", "with kvstate"),
        (
            (
                answer.product,
                f"{answer.reused_tokens} of {answer.prompt_tokens}",
                f"{answer.plain_seconds * 1e3:,.0f} ms",
                f"{answer.cached_seconds * 1e3:,.0f} ms",
            )
            for answer in outcome.answers
        ),
    )
    say()
    say(f"Reused {outcome.reused_tokens:,} of {outcome.prompt_tokens:,} prompt tokens.")
    if has_store:
        ready = f"the catalogue was ready in {outcome.catalogue_seconds:.2f} s"
        say(f"Of those, {outcome.store_tokens:,} came from the store, and {ready}.")
    if outcome.catalogue_is_saved and not outcome.store_tokens:
        say("Run this again to start from the store.")
    say(f"The first token came {outcome.speedup:.1f} times sooner.")
    subject = "The greedy output is" if beams == 1 else f"The {beams} beams are"
    say(
        f"{subject} {'identical' if outcome.identical else 'NOT identical'} to plain transformers'."
    )
    verdict = "rebuild" if outcome.log_rebuilds_tree else "do NOT rebuild"
    say(f"The log's {outcome.events:,} events {verdict} the live tree.")
    if log is not None:
        say(f"Check it with: kvstate verify {shlex.quote(str(log))}")
