version: v2
modules:
  - path: proto
# scripts/lint compares with tests/compatibility/protocol.binpb. After a release, renew that with:
#   buf build --exclude-source-info -o tests/compatibility/protocol.binpb
breaking:
  use:
    - FILE
  # Servers of a cluster run one release, and tests/compatibility has the data of earlier ones.
  ignore:
    - proto/stepwell/peer
    - proto/stepwell/stored
lint:
  use:
    - STANDARD
    - COMMENT_SERVICE
    - COMMENT_RPC
  except:
    # Step and Pull both answer with Update, so that a client reads them with one piece of code.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_RESPONSE_STANDARD_NAME
    # An enum's zero value is its default, such as DTYPE_F32, so that a request may leave it out.
    - ENUM_ZERO_VALUE_SUFFIX
    # ParameterServer says what it is.
    - SERVICE_SUFFIX
  # These keep TensorFlow's names.
  ignore:
    - proto/tensorflow
  ignore_only:
    # Stored records, and the servers that exchange them, carry their version in the volume's label.
    PACKAGE_VERSION_SUFFIX:
      - proto/stepwell/peer
      - proto/stepwell/stored
    RPC_REQUEST_STANDARD_NAME:
      - proto/stepwell/peer
    # It would spell DType's prefix D_TYPE_.
    ENUM_VALUE_PREFIX:
      - proto/stepwell/v1/tensor.proto
