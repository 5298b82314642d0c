// Every engine, as its file defines it: extern const Engine kName{...};
TREADLE_ENGINE(kCpuMap)
TREADLE_ENGINE(kPointwise)
TREADLE_ENGINE(kReduction)
TREADLE_ENGINE(kRows)
