"""The hosts' released checkpoints."""


def load_released(blueprint, files, trust_pickle):
    raise NotImplementedError


def load_released_proposer(blueprint, files, trust_pickle):
    raise NotImplementedError
