from tensorsession.v1 import listing_pb2 as _listing_pb2
from tensorsession.v1 import model_pb2 as _model_pb2
from tensorsession.v1 import replay_pb2 as _replay_pb2
from tensorsession.v1 import session_pb2 as _session_pb2
from tensorsession.v1 import staging_map_pb2 as _staging_map_pb2
from tensorsession.v1 import stream_pb2 as _stream_pb2
from tensorsession.v1 import tensor_array_pb2 as _tensor_array_pb2
from google.protobuf import descriptor as _descriptor
from typing import ClassVar as _ClassVar

DESCRIPTOR: _descriptor.FileDescriptor
