"""CTC for one item in float64: the textbook recursions in log space, and an enumeration of all paths."""

import itertools

import numpy as np


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def collapsed(labels):
    return [label for label, _ in itertools.groupby(labels)]


def emitted(path, blank, merge_repeated=True):
    return [int(label) for label in (collapsed(path) if merge_repeated else path) if label != blank]


def needed_frames(labels, merge_repeated=True):
    return len(labels) + (len(labels) - len(collapsed(labels))) * merge_repeated


def _states(labels, blank, merge_repeated):
    """Each state's class, and the log-weights of coming to it from 0, 1 and 2 states before."""
    classes = np.full(2 * len(labels) + 1, blank)
    classes[1::2] = labels
    moves = np.zeros((3, len(classes)))
    moves[2, 0::2] = -np.inf
    if merge_repeated:
        moves[2, 3::2][np.diff(labels) == 0] = -np.inf
    else:
        moves[0, 1::2] = -np.inf
    return classes, moves


def _candidates(row, moves):
    padded = np.concatenate([[-np.inf, -np.inf], row])
    return np.stack([padded[2:], padded[1:-1], padded[:-2]]) + moves


def _start(classes):
    return np.where(np.arange(len(classes)) == 0, 0, -np.inf)


def _forward(log_probs, labels, blank, merge_repeated):
    """The sums into each state before its frame's own probability, less a constant per frame, and the total."""
    classes, moves = _states(labels, blank, merge_repeated)
    row, offset, arrivals = _start(classes), 0, np.empty((len(log_probs), len(classes)))
    for frame, scores in enumerate(log_probs):
        arrivals[frame] = np.logaddexp.reduce(_candidates(row, moves))
        row = arrivals[frame] + scores[classes]
        top = max(row.max(), -1e300)
        row, offset = row - top, offset + top
    return classes, arrivals, offset + np.logaddexp.reduce(row[-2:])


def loss_and_gradient(logits, labels, blank, merge_repeated=True, normalize=True):
    log_probs = log_softmax(logits) if normalize else logits
    classes, before, total = _forward(log_probs, labels, blank, merge_repeated)
    if total == -np.inf:
        return np.inf, np.zeros_like(logits)
    _, after, _ = _forward(log_probs[::-1], labels[::-1], blank, merge_repeated)
    occupancy = np.exp(log_softmax(before + log_probs[:, classes] + after[::-1, ::-1]))
    gradient = np.exp(log_probs) if normalize else np.zeros_like(logits)
    np.subtract.at(gradient.T, classes, occupancy.T)
    return -total, gradient


def best_path(logits, labels, blank):
    """With the documented rule for ties. The path is None if there is none."""
    classes, moves = _states(labels, blank, merge_repeated=True)
    row, steps = _start(classes), []
    for scores in logits:
        candidates = _candidates(row, moves)
        steps.append(candidates.argmax(0).astype(np.uint8))
        row = candidates.max(0) + scores[classes]
    state = len(classes) - 1 - int(row[::-1][:2].argmax())
    if row[state] == -np.inf:
        return None
    path = []
    for step in reversed(steps):
        path.insert(0, classes[state])
        state -= int(step[state])
    return path


def frame_scores(logits, path, normalize=True):
    return (log_softmax(logits) if normalize else logits)[np.arange(len(path)), np.array(path, int)]


def score_of(logits, path):
    return frame_scores(logits, path).sum()


def by_enumeration(logits, labels, blank, merge_repeated):
    """The loss, its gradient, and the best score."""
    frames, classes = logits.shape
    probabilities = np.exp(log_softmax(logits))
    paths = itertools.product(range(classes), repeat=frames)
    paths = np.array([path for path in paths if emitted(path, blank, merge_repeated) == labels])
    if not len(paths):
        return np.inf, np.zeros_like(logits), -np.inf
    weights = probabilities[np.arange(frames), paths].prod(1)
    occupancy = np.tensordot(weights, np.eye(classes)[paths], 1) / weights.sum()
    return -np.log(weights.sum()), probabilities - occupancy, np.log(weights.max())
