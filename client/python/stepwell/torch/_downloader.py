"""The calls that get a subscriber its next version."""

import functools
from collections.abc import Collection, Mapping

import numpy as np
import torch
from torch import nn

import stepwell
from stepwell._arrays import BF16, CODES, F16, F32, Array, DType
from stepwell._call import Wait
from stepwell._connection import Connection
from stepwell._deltas import UNSIGNED
from stepwell._frames import parse_slices
from stepwell._link import Link
from stepwell._pulling import fetch_update, pull_header
from stepwell._reader import View
from stepwell._receiver import Arrival, Followers, Listing, Source, arrivals_in, read_first_frame
from stepwell.torch import _attach, _attached
from stepwell.torch._download import Download
from stepwell.torch._host import WIRE_TYPES
from stepwell.torch._matching import Key
from stepwell.torch._weights import Marks, Weights
from stepwell.v1 import service_pb2, tensor_pb2


class Downloader(Listing):
    """Knows the version that the module has, and gets later ones. For one thread at a time."""

    def __init__(self, connection: Connection, model: str, module: nn.Module) -> None:
        super().__init__()
        self._connection, self._model, self._module = connection, model, module
        self._link = Link(connection.address)
        self._download: Download | None = None  # While a Pull call is read.
        # These are as the last `write` left them.
        self._attachments: Mapping[str, tensor_pb2.Attachment] = {}
        self._marks: Marks = {}
        self._never_bases: set[Key] = set()

    def has(self, version: service_pb2.Version) -> bool:
        """Whether the module holds that version, with no edits."""
        return self.held == version and Weights(self._module).marks() == self._marks

    def latest(self, wait: Wait, patient: bool) -> service_pb2.Update.Header:
        """Gets the header of the model's latest version.

        If `patient`, it waits for a version that is not held, or for every worker to finish.
        """
        request = service_pb2.PullRequest(model=self._model, list_only=True, held=self.held)
        if patient and self.held is None:
            request.wait = True
        elif patient:
            request.after = self.header.version.step
            # This has the server keep the held version as a base, if it has let go of it.
            wire = request.encoding.wire = CODES[_wire_for(self._module)]
            request.encoding.changes_per_byte = self._link.changes_per_byte_for(self.entries, wire)
        return pull_header(self._connection, request, wait)

    def download(self, latest: service_pb2.Version, wait: Wait) -> Download:
        """Gets `latest` or a later version, with nothing `wanting`. It only reads the module."""
        held = self.header.version
        has_same_list = (held.generation, held.revision) == (latest.generation, latest.revision)
        resend = self._never_bases if has_same_list else set()
        wire = CODES[_wire_for(self._module)]
        while True:
            request = service_pb2.PullRequest(
                model=self._model,
                encoding=service_pb2.Encoding(wire=wire, attachments=True),
                resend=[key for key in resend if isinstance(key, int)],
            )
            download = fetch_update(self._connection, self, request, wait, self._link)
            assert isinstance(download, Download)
            if self._add_attachments(download, resend, wait):
                if not (wanting := download.wanting()):
                    download.finish()
                    return download
                resend = resend | wanting
            if wait.remaining() <= 0:
                raise wait.expired()

    def write(self, download: Download) -> None:
        """Puts the last download in the module. Ctrl-C takes effect once it is all there."""
        # The module's own code loads these. It goes first, so that an error there writes no more.
        _attached.write(download.weights.survey, download.derived)
        download.follow()
        try:
            with torch.inference_mode():  # Only there can tensors that were made there be written.
                self.apply(download)
        finally:
            if self.header is download.header:
                self._attachments, self._never_bases = download.attachments, download.never_bases()
                self._marks = {}  # If reading the module is interrupted, nothing in it is trusted.
                self._marks = download.weights.marks()

    def fetch(self, lead: Source, wait: Wait, followers: Followers | None = None) -> Download:
        first = read_first_frame(lead.call, wait)
        header = first[2].header
        attachments = {} if header.all_attachments else self._attachments
        attachments = {**attachments, **{spec.name: spec for spec in header.attachments}}
        entries, wire = self._list_after(header), WIRE_TYPES[_wire_for(self._module)]
        download = Download(header, entries, attachments, self._model, Weights(self._module), wire)
        download.bases = self._marks.copy()
        self._download = download
        try:
            self._read_parts(lead, first, wait, followers, functools.partial(self._take, download))
        finally:
            self._download = None
        return download

    def _take(self, download: Download, _: object, frame: bytes, at: int, __: object) -> None:
        slices, start = parse_slices(frame, at)
        data = memoryview(frame)[start:]
        for arrival in arrivals_in(download.entries, slices, len(data)):
            key = arrival.entry.index
            if key not in download.values:  # It has been removed.
                continue
            if arrival.dtype.itemsize != download.values[key].dtype.itemsize:
                raise stepwell.Error(f"the server sent {arrival.entry.spec.name!r} in a wrong type")
            if not arrival.encoded_bytes:
                unsigned = UNSIGNED[arrival.dtype.itemsize]
                bits = np.frombuffer(data, unsigned, arrival.count, arrival.offset)
                download.add(key, arrival.start, bits)
            elif result := self._result_of(arrival, data):
                download.add(key, arrival.start, result[1], changed=result[0])
            else:
                download.mismatched.add(key)

    def _held_bits(self, arrival: Arrival) -> Array | None:
        entry, download = arrival.entry, self._download
        # A delta is checked against only one of the members that get it. They are known to be alike
        # only if they got the last version under the same names.
        if download is None or entry not in self.entries[entry.index : entry.index + 1]:
            return None
        return download.held_bits(entry.index, arrival.start, arrival.count)

    def _add_attachments(self, download: Download, resend: Collection[Key], wait: Wait) -> bool:
        """Fetches the attachments that the module lacks.

        Returns False if they changed meanwhile.
        """
        had = self._attachments
        wanted: list[tensor_pb2.Attachment] = []
        for name, spec in download.attachments.items():
            if name not in download.values:
                continue
            if not all(member.is_live for member in download.values[name].members):
                wanted.append(spec)
            elif name in resend or name not in had or had[name].digest != spec.digest:
                if marks := _marks_if_held(download, spec):
                    download.bases |= marks
                else:
                    wanted.append(spec)
        if checked := [spec.name for spec in wanted if spec.digest_only]:
            raise stepwell.InvalidArgument(
                f'the frozen {checked} differ from those that model "{self._model}" was made with, '
                "which it does not store; load the same weights first"
            )
        if not wanted:
            return True
        view = View(self._connection, service_pb2.PullRequest(model=self._model), self)
        view._fetch(wanted, download.add_attachment, wait)
        return download.partial_keys().isdisjoint(spec.name for spec in wanted)


def _marks_if_held(download: Download, spec: tensor_pb2.Attachment) -> Marks:
    """The marks of the attachment's members if they have its contents already, or else none.

    That is usual for a frozen base model.
    """
    members = download.values[spec.name].members
    marks = download.weights.marks(members)
    own = (_attach.describe(member.name, member.value).spec for member in members)
    return marks if all((e.digest, e.dtype) == (spec.digest, spec.dtype) for e in own) else {}


def _wire_for(module: nn.Module) -> DType:
    """The type in which `module` should get a trained model's parameters."""
    types = {param.dtype for param in module.parameters()}
    floats = {dtype for dtype in types if dtype.is_floating_point or dtype.is_complex}
    return BF16 if floats == {torch.bfloat16} else F16 if floats == {torch.float16} else F32
