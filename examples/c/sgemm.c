/* c = 2 * a * b + c in one call, with every algorithm of the GPU, or of the CPU where there is none.
 *
 *   cc sgemm.c -I<prefix>/include -L<prefix>/lib -ltreadle
 *   cc sgemm.c -I<prefix>/include <prefix>/lib/libtreadle_static.a -lstdc++ -lm */
#include <stdio.h>
#include <stdlib.h>
#include <treadle/treadle.h>

enum { kM = 70, kN = 45, kK = 33, kLda = 40 };

static const treadle_context kContext = {TREADLE_DEVICE_CURRENT, NULL};
static float a[kM][kLda], b[kK][kN], old_c[kM][kN], c[kM][kN];

static void check(treadle_status status) {
  const char* message = NULL;
  if (status == TREADLE_STATUS_OK) return;
  treadle_last_error(&message);
  fprintf(stderr, "treadle: %s\n", message);
  exit(EXIT_FAILURE);
}

static float* on_device(const void* values, size_t bytes) {
  void* address = NULL;
  check(treadle_allocate(kContext, bytes, &address));
  check(treadle_copy(kContext, address, values, bytes));
  return address;
}

static int count_wrong(void) {
  int wrong = 0;
  for (int i = 0; i < kM * kN; ++i) {
    float sum = 0;
    for (int k = 0; k < kK; ++k) sum += a[i / kN][k] * b[k][i % kN];
    wrong += c[i / kN][i % kN] != 2 * sum + old_c[i / kN][i % kN];
  }
  return wrong;
}

int main(void) {
  /* Small integers, so that every algorithm is exact. */
  for (int i = 0; i < kM * kLda; ++i) a[i / kLda][i % kLda] = (float)(i % 7 - 3);
  for (int i = 0; i < kK * kN; ++i) b[i / kN][i % kN] = (float)(i % 11 - 5);
  for (int i = 0; i < kM * kN; ++i) old_c[i / kN][i % kN] = (float)(i % 4);
  float* device_a = on_device(a, sizeof a);
  float* device_b = on_device(b, sizeof b);

  const char* const* algorithms = NULL;
  size_t count = 0;
  int failures = 0;
  check(treadle_algorithms(kContext.device, "sgemm", &algorithms, &count));
  for (size_t i = 0; i < count; ++i) {
    float* device_c = on_device(old_c, sizeof c);
    check(treadle_sgemm(kContext, kM, kN, kK, 2, device_a, kLda, device_b, kN, 1, device_c, kN, algorithms[i]));
    check(treadle_copy(kContext, c, device_c, sizeof c));
    check(treadle_free(kContext, device_c));
    const int wrong = count_wrong();
    printf("%s: %d of %d elements are wrong\n", algorithms[i], wrong, kM * kN);
    failures += wrong > 0;
  }
  check(treadle_free(kContext, device_a));
  check(treadle_free(kContext, device_b));
  return failures == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
