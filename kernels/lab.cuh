// Goes ahead of a user's own kernel (wb.Kernel). It has the compiler describe the kernel's
// parameters, so that macros, typedefs and templates need no parsing.

// NVRTC has no <stdint.h>.
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;

struct __half;
struct __half2;

namespace workbench_lab {

// A code is 1000 * bytes + the letter of NumPy's dtype.kind. 'V' is any other type.
template <class T>
constexpr long long code_of_value() {
  if constexpr (__is_class(T) || __is_union(T))
    return 1000 * sizeof(T) + 'V';
  else if constexpr (__is_enum(T))
    return code_of_value<__underlying_type(T)>();
  else
    return 1000 * sizeof(T) + (T(0.5) != T(0) ? 'f' : T(-1) < T(0) ? 'i' : 'u');
}
template <class T>
constexpr long long code = code_of_value<T>();
template <class T>
constexpr long long code<volatile T> = code<T>;
template <class T>
constexpr long long code<T*> = 8000 + 'u';  // an address in a table
template <class T, size_t N>
constexpr long long code<T[N]> = code<T>;
template <>
constexpr long long code<bool> = 1000 + 'b';
template <>
constexpr long long code<void> = 1000 + 'V';
template <>
constexpr long long code<__half> = 2000 + 'f';

// What an array behind a pointer holds. Wide loads of floats read ordinary arrays.
template <class T>
constexpr long long element = code<T>;
template <>
constexpr long long element<__half2> = code<__half>;
template <>
constexpr long long element<float2> = code<float>;
template <>
constexpr long long element<float3> = code<float>;
template <>
constexpr long long element<float4> = code<float>;
template <>
constexpr long long element<double2> = code<double>;

// The last digit: 0 for a value, 1 for an array that is only read, 2 for one that may be written.
template <class T>
constexpr long long parameter = 10 * code<T>;
template <class T>
constexpr long long parameter<T*> = 10 * element<T> + 2;
template <class T>
constexpr long long parameter<const T*> = 10 * element<T> + 1;

template <long long...>
struct Codes {};
template <class... T>
Codes<parameter<T>...> codes(void (*)(T...));

// The codes are read from this kernel's mangled name.
template <class>
__global__ void signature() {}

}  // namespace workbench_lab
