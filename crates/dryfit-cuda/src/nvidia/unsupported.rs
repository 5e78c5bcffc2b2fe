//! Libraries with no stand-in. Each is refused at the call that all its other calls depend on.

refuse! { 1, "cuSOLVER, which torch.linalg uses": cusolverDnCreate }
refuse! { 1, "cuSPARSE, which sparse tensors use": cusparseCreate cusparseLtInit }
