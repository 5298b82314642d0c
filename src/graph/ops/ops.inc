// Every op, as its file defines it: extern const OpDef kName{...};
TREADLE_OP(kPointwise)
TREADLE_OP(kMatmul)
