/* Prints the message of each bad call. The process must live through all of them. */
#include <stdio.h>
#include <treadle/treadle.h>

static void show(treadle_status status) {
  const char* message = "accepted";
  if (status != TREADLE_STATUS_OK) treadle_last_error(&message);
  puts(message);
}

int main(void) {
  const treadle_context cpu = {TREADLE_DEVICE_CPU, NULL};
  float a[16] = {0}, b[16] = {0}, c[16] = {0};
  const char* const* names = NULL;
  size_t count = 0;
  show(treadle_sgemm(cpu, 2, -3, 4, 1, a, 4, b, 3, 0, c, 3, NULL));
  show(treadle_tf32_gemm(cpu, 2, 3, 4, 1, a, 3, b, 3, 0, c, 3, NULL));
  show(treadle_hgemm(cpu, 2, 3, 4, 1, a, 4, NULL, 3, 0, c, 3, NULL));
  show(treadle_hgemm(cpu, 2, 3, 4, 1, (const char*)a + 1, 4, b, 3, 0, c, 3, NULL));
  show(treadle_sgemm(cpu, 2, 3, 4, 1, a, INT64_MAX, b, 3, 0, c, 3, NULL));
  show(treadle_sgemm(cpu, 2, 2, 2, 1, a, 2, b, 2, 0, a, 2, NULL));
  show(treadle_sgemm(cpu, 0, 3, 4, 1, NULL, 4, b, 3, 0, NULL, 3, "quick"));
  show(treadle_gemv(cpu, 2, 3, 1, a, 3, b, 0, NULL, NULL));
  show(treadle_reduce_sum(cpu, -1, a, c, NULL));
  show(treadle_algorithms(cpu.device, "dgemm", &names, &count));
  show(treadle_query_devices(NULL, &count));
  show(treadle_sgemm(cpu, 2, 3, 0, 1, NULL, 0, NULL, 3, 0, c, 3, NULL));
  return 0;
}
