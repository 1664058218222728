"""The keyed functions behind redaction. AES does all the hiding."""

import secrets

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

Tokens = NDArray[np.uint32]
Words = NDArray[np.uint64]

_ROUNDS = 8
_HALF_MASKS = (0x7FFF, 0xFFFF)  # a token's upper 15 bits, and its lower 16
_FINGERPRINT = 1 << 63  # no round's input has this bit


class TokenCipher:
    """Has a random key of its own, which it never shows."""

    def __init__(self) -> None:
        # ECB is AES itself, applied to many blocks in one call. No output is stored as it is.
        self._aes = Cipher(algorithms.AES(secrets.token_bytes(16)), modes.ECB()).encryptor()

    def fingerprints(self, words: Words) -> Words:
        blocks = np.empty((len(words), 2), np.uint64)
        blocks[:, 0], blocks[:, 1] = words, _FINGERPRINT
        return self._encrypt(blocks, _room_for(blocks)).view(np.uint64)[::2]

    def permute(self, tokens: Tokens, tweaks: Words) -> Tokens:
        """Each token's image under the permutation of 31-bit numbers that its tweak chooses.

        AES permutes 128 bits, and cutting its output short would let two tokens collide. A Feistel
        network, with AES as its round function, is one-to-one at any width.
        """
        halves = [tokens >> 16, tokens & 0xFFFF]
        blocks = np.zeros((len(tokens), 2), np.uint64)
        blocks[:, 0] = tweaks
        inputs, room = blocks.view(np.uint32)[:, 2], _room_for(blocks)
        for number in range(_ROUNDS):
            side = number % 2
            inputs[:] = halves[1 - side] | number << 16
            halves[side] ^= self._encrypt(blocks, room).view(np.uint32)[::4] & _HALF_MASKS[side]
        return (halves[0] << 16 | halves[1]).view(np.uint32)

    def _encrypt(self, blocks: Words, room: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return room[: self._aes.update_into(blocks.reshape(-1).view(np.uint8).data, room.data)]


def _room_for(blocks: Words) -> NDArray[np.uint8]:
    return np.empty(blocks.nbytes + 16, np.uint8)  # `update_into` wants a block to spare
