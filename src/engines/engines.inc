// Every engine, as its file defines it: extern const Engine kName{...};
TREADLE_ENGINE(kCpuMap)
