"""Slow and obvious answers, which share nothing with the package."""

import itertools

import numpy as np


def brute_force_losses(units):
    """The least ‖w − a·t‖² of each row, over every ternary code at its best scale."""
    codes = np.array(list(itertools.product((-1, 0, 1), repeat=units.shape[1])))
    scales = units @ codes.T / np.maximum((codes**2).sum(axis=1), 1)
    return ((units[:, None] - scales[..., None] * codes) ** 2).sum(axis=2).min(axis=1)


def threshold_rule_losses(units):
    kept = np.abs(units) > 0.7 * np.abs(units).mean(axis=1, keepdims=True)
    scales = (np.abs(units) * kept).sum(axis=1, keepdims=True) / np.maximum(kept.sum(axis=1, keepdims=True), 1)
    return ((units - scales * np.sign(units) * kept) ** 2).sum(axis=1)


def packed_bytes(trits):
    flat = [int(trit) for trit in np.ravel(trits)]
    flat += [0] * (-len(flat) % 5)
    return bytes(sum((trit + 1) * 3**k for k, trit in enumerate(flat[i : i + 5])) for i in range(0, len(flat), 5))


def unpacked_trits(data, count):
    return np.array([int(byte) // 3**k % 3 - 1 for byte in data for k in range(5)][:count])


def hadamard_matrix(width, block):
    matrix = np.ones((1, 1))
    while len(matrix) < block:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]]) / np.sqrt(2)
    return np.kron(np.eye(width // block), matrix)


def relative_error(original, approximation):
    return float(((original - approximation) ** 2).sum() / (original**2).sum())
