#include "device.h"

#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

#include <stdexcept>

namespace paceline {
namespace {

constexpr size_t kHugePage = 2 << 20;
constexpr size_t kSmallPage = 64 << 10;  // the largest base page that Linux uses
constexpr size_t kMostSpare = 512 << 20;
constexpr size_t kWeightRegion = 64 << 20;

const Kernels& named(const std::string& name) {
  for (const Kernels* kernels : instruction_sets())
    if (kernels->name == name) return *kernels;
  throw std::invalid_argument("this processor does not run the " + name + " kernels");
}

}  // namespace

Region& Region::operator=(Region&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  return *this;
}

Region::~Region() {
  if (data_) munmap(data_, size_);
}

void Region::reserve(size_t bytes) {
  if (bytes <= size_) return;
  bytes = std::max(bytes, size_ + size_ / 2);
  size_t unit = bytes >= kHugePage ? kHugePage : kSmallPage, size = round_up(bytes, unit);
  void* mapped = mmap(nullptr, size + unit, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  byte* start = static_cast<byte*>(mapped);
  byte* data = start + (unit - reinterpret_cast<uintptr_t>(start) % unit) % unit;
  if (data > start) munmap(start, data - start);
  munmap(data + size, start + unit - data);
  if (data_ && mremap(data_, size_, size, MREMAP_MAYMOVE | MREMAP_FIXED, data) == MAP_FAILED) {
    munmap(data, size);
    throw std::bad_alloc();
  }
  if (unit == kHugePage) madvise(data, size, MADV_HUGEPAGE);
  data_ = data, size_ = size;
}

SpareRegions::SpareRegions()
    : limit_(std::min(kMostSpare, size_t(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE) / 16)) {}

Region SpareRegions::take() {
  std::lock_guard lock(mutex_);
  if (regions_.empty()) return {};
  Region region = std::move(regions_.back());
  regions_.pop_back();
  bytes_ -= region.size();
  return region;
}

void SpareRegions::give(Region region) {
  if (!region.size() || madvise(region.data(), region.size(), MADV_FREE)) return;
  std::lock_guard lock(mutex_);
  bytes_ += region.size();
  regions_.push_back(std::move(region));
  for (; bytes_ > limit_; regions_.pop_front()) bytes_ -= regions_.front().size();
}

std::vector<const Kernels*> instruction_sets() {
  std::vector<const Kernels*> sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) {
      if (__builtin_cpu_supports("avx512bf16")) sets.push_back(&avx512);
      sets.push_back(&avx512vnni);
    }
    sets.push_back(&avx512bw);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back(&avx2);
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back(&neon);
#endif
  sets.push_back(&portable);
  return sets;
}

Device::Device(const std::string& instruction_set, int threads) : kernels(named(instruction_set)), pool(threads) {}

std::shared_ptr<byte> Device::allocate_weights(size_t bytes) {
  bytes = round_up(bytes, 128);
  auto region = weights_.lock();
  if (!region || weights_used_ + bytes > region->size()) {
    weights_ = region = std::make_shared<Region>();
    region->reserve(std::max(bytes, kWeightRegion));
    weights_used_ = 0;
  }
  weights_used_ += bytes;
  return {region, region->data() + weights_used_ - bytes};
}

}  // namespace paceline
