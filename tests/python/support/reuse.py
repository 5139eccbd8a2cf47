"""A test runs once for each target, and those runs need the same inputs and the same reference."""

import copy
import functools
import pickle


def reused(count):
    """Makes a pure function remember its last `count` results, by the values of its arguments. Callers get copies."""

    def decorate(function):
        remembering = functools.lru_cache(count)(lambda pickled: function(*pickle.loads(pickled)))
        return lambda *arguments: copy.deepcopy(remembering(pickle.dumps(arguments)))

    return decorate
