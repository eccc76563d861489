"""Which ops the server runs, and why it does not run the others."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from tensorsession._protocol.text import quote
from tensorsession.errors import Unimplemented
from tensorsession_server.engine.nodes import KINDS
from tensorsession_server.kernels.registry import kernels

MISSING = "the server has no kernel for it"

REFUSED_OPS: Mapping[str, str] = {
    op: reason
    for reason, ops in {
        "it would run the client's code on the server": "PyFunc PyFuncStateless EagerPyFunc XlaCallModule",
        "it is for TensorFlow's old V1 checkpoints; use the default format": "Save SaveSlices Restore RestoreSlice",
        "it would read the server's files in a way that --files-dir does not cover": """
            ImmutableConst LMDBReader RecordInput LMDBDataset SqlDataset LoadDataset
        """,
        "it would write the server's files in a way that --files-dir does not cover": """
            CreateSummaryDbWriter SaveDataset SaveDatasetV2 SnapshotDataset SnapshotDatasetV2 FileSystemSetConfiguration
        """,
        "it would have the server contact another host": """
            Rpc TryRpc RpcCall RpcClient RpcServer DataServiceDataset DataServiceDatasetV2
            DataServiceDatasetV3 DataServiceDatasetV4 RegisterDataset RegisterDatasetV2 DebugIdentity DebugIdentityV2
            DebugIdentityV3 DebugNanCount DebugNumericSummary
        """,
        "an iterator's position is not kept in checkpoints; leave it out, and `skip` what was read": """
            SerializeIterator DeserializeIterator
        """,
        "it would stop the server": "Abort",
    }.items()
    for op in ops.split()
}
# These run only on a server with --files-dir.
FILE_OPS = frozenset(
    """
    ReadFile WriteFile MatchingFiles SaveV2 RestoreV2 MergeV2Checkpoints InitializeTableFromTextFile
    InitializeTableFromTextFileV2 GenerateVocabRemapping LoadAndRemapMatrix CreateSummaryFileWriter
    MatchingFilesDataset TFRecordDataset TFRecordDatasetV2 TextLineDataset FixedLengthRecordDataset
    FixedLengthRecordDatasetV2 CSVDataset CSVDatasetV2 DatasetToTFRecord TFRecordReaderV2 TextLineReaderV2
    WholeFileReaderV2 FixedLengthRecordReaderV2
    """.split()  # noqa: SIM905
)
_MAX_LISTED = 30


def supported_ops() -> list[str]:
    return sorted({*kernels(), *KINDS})


def is_supported(op: str, functions: Collection[str]) -> bool:
    return op in kernels() or op in KINDS or op in functions


def unimplemented(nodes_by_op: Mapping[str, str]) -> Unimplemented:
    """The error for a run that needs these ops, each given with one of its nodes."""
    listed = [
        f"{quote(op, 60)[1:-1]} (node {quote(node, 60)}{f', refused: {REFUSED_OPS[op]}' if op in REFUSED_OPS else ''})"
        for op, node in sorted(nodes_by_op.items())[:_MAX_LISTED]
    ]
    if len(nodes_by_op) > _MAX_LISTED:
        listed.append(f"and {len(nodes_by_op) - _MAX_LISTED} more")
    return Unimplemented(
        f"the run needs ops that this server does not run: {', '.join(listed)}; `tensorsession check` lists a graph's",
        "UNSUPPORTED_OP",
    )
