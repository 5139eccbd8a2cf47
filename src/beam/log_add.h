// log(exp(a) + exp(b)), to 1e-14 and several times as fast as two calls of the C library.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

namespace seqkern::beam {

class LogAdd {
 public:
  static const LogAdd& instance() {
    static const LogAdd kInstance;
    return kInstance;
  }

  double operator()(double a, double b) const {
    const double greater = std::max(a, b);
    const double gap = std::abs(a - b) * kPiecesPerUnit;
    if (!(gap < kPieces)) return greater;  // Also for two infinities.
    const auto piece = static_cast<int>(gap);
    const Series& c = series_[piece];
    const double x = gap - piece - 0.5, x2 = x * x;
    const double low = c[0] + c[1] * x + (c[2] + c[3] * x) * x2;
    const double high = c[4] + c[5] * x + (c[6] + c[7] * x) * x2;
    return greater + (low + high * (x2 * x2));
  }

 private:
  static constexpr int kPiecesPerUnit = 8;
  static constexpr int kPieces = 36 * kPiecesPerUnit;  // exp(-36) is 2e-16.
  using Series = std::array<double, 8>;

  // Taylor series of log(1 + exp(-d)) about the middle of each piece. Its slope is -s, where s = 1 / (1 +
  // exp(d)) has the slope s^2 - s, which gives each term from those before.
  LogAdd() {
    for (int piece = 0; piece < kPieces; ++piece) {
      const double middle = (piece + 0.5) / kPiecesPerUnit;
      Series s{1 / (1 + std::exp(middle))};
      series_[piece][0] = std::log1p(std::exp(-middle));
      for (int power = 1; power < std::ssize(s); ++power) {
        double slope = -s[power - 1];
        for (int left = 0; left < power; ++left) slope += s[left] * s[power - 1 - left];
        s[power] = slope / (power * kPiecesPerUnit);
        series_[piece][power] = -s[power - 1] / (power * kPiecesPerUnit);
      }
    }
  }

  alignas(64) std::array<Series, kPieces> series_;
};

}  // namespace seqkern::beam
