# Writes every file under KERNEL_DIR into OUTPUT, as entries of a C++ table: {"path", R"(text)"},
file(GLOB_RECURSE paths RELATIVE ${KERNEL_DIR} ${KERNEL_DIR}/*.cuh ${KERNEL_DIR}/*.h)
set(table "")
foreach(path IN LISTS paths)
  file(READ ${KERNEL_DIR}/${path} text)
  string(APPEND table "{\"${path}\", R\"treadle(${text})treadle\"},\n")
endforeach()
file(WRITE ${OUTPUT} "${table}")
