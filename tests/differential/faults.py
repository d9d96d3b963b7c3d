"""Faults of the first release. Each function puts one back, in the process that calls it."""

from stepwell.torch import _checksums, _generators, _survey


def generators_are_not_restored():
    _generators.restore = lambda *_: None


def edits_through_data_are_not_seen():
    """A tensor's version counts other writes, but not those."""

    def versions(self, positions=None):
        every = [tensor._version for tensor in self._tensors]
        return every if positions is None else [every[at] for at in positions]

    _checksums.Checksums.read = versions


def all_buffers_are_averaged():
    _survey.Member.is_statistic = property(
        lambda member: member.is_live and not member.is_parameter
    )
