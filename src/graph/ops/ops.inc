// Every op, as its file defines it: extern const OpDef kName{...};
TREADLE_OP(kPointwiseOp)
TREADLE_OP(kMatmul)
TREADLE_OP(kSdpa)
TREADLE_OP(kSdpaFp8)
TREADLE_OP(kSdpaBackward)
TREADLE_OP(kAttentionScore)
