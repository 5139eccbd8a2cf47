#include "c_api/boundary.h"

#include <array>
#include <cstdio>

namespace seqkern::c_api {
namespace {

// Of a fixed size, so that running out of memory can be reported. OpenCL's build logs are the longest.
thread_local std::array<char, 4096> last_error;

seqkern_status remember(seqkern_status status, const char* message) {
  static_cast<void>(std::snprintf(last_error.data(), last_error.size(), "%s", message));
  return status;
}

}  // namespace

seqkern_status status_of_exception() noexcept {
  try {
    throw;
  } catch (const ValueError& error) {
    return remember(SEQKERN_VALUE_ERROR, error.what());
  } catch (const TypeError& error) {
    return remember(SEQKERN_TYPE_ERROR, error.what());
  } catch (const BackendError& error) {
    return remember(SEQKERN_BACKEND_ERROR, error.what());
  } catch (const std::bad_alloc& error) {
    return remember(SEQKERN_OUT_OF_MEMORY, error.what());
  } catch (const std::exception& error) {
    return remember(SEQKERN_INTERNAL_ERROR, error.what());
  } catch (...) {
    return remember(SEQKERN_INTERNAL_ERROR, "an unknown exception");
  }
}

}  // namespace seqkern::c_api

const char* seqkern_last_error() { return seqkern::c_api::last_error.data(); }

const char* seqkern_version() { return SEQKERN_VERSION; }
