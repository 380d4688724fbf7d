/* lossc compile examples/poly.loss -o build
 * cc -O2 -march=native -ffp-contract=off -Ibuild/poly examples/main.c build/poly/poly.c -lm */
#include <stdio.h>

#include "poly.h"

int main(void) {
  const float logits[2][3] = {{1, 2, 3}, {0, 0, 0}};
  const int64_t target[2] = {2, 0};
  float value, gradient[2][3];
  const int status = poly_f32(*logits, target, 2, 3, 1.0, LOSSC_MEAN, &value, *gradient);
  if (status == LOSSC_OK) printf("%.6f %.6f %.6f\n", value, gradient[0][2], gradient[1][1]);
  return status;
}
