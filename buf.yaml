version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
    - COMMENTS
  ignore_only:
    # Text GraphDefs spell these values as TensorFlow does: DT_FLOAT, DT_INVALID, FULL_TRACE.
    ENUM_VALUE_PREFIX:
      - protos/tensorsession/v1/tensor.proto
    ENUM_ZERO_VALUE_SUFFIX:
      - protos/tensorsession/v1/tensor.proto
breaking:
  use:
    - FILE
