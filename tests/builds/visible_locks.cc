// Tells ThreadSanitizer what Abseil's locks do. Debian builds Abseil without the sanitizer, and its
// locks are atomics and futexes, so all that they guard would look like a race.
//
// The linker sends our calls of each symbol below to its wrapper, which annotates the real call as
// an instrumented Abseil would. A function that is missing here causes false reports, and hides
// none. The symbols are Debian 12's: with another Abseil, this does not link.

#include <sanitizer/tsan_interface.h>

#include <vector>

#include "absl/algorithm/container.h"
#include "absl/synchronization/blocking_counter.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"

// Declares Real##name, and begins the definition of what is called in its place.
#define WRAP(symbol, Result, name, ...)                     \
  Result Real##name(__VA_ARGS__) __asm__("__real_" symbol); \
  Result name(__VA_ARGS__) __asm__("__wrap_" symbol);       \
  Result name(__VA_ARGS__)

namespace stepwell::testing {
namespace {

using absl::BlockingCounter;
using absl::Condition;
using absl::CondVar;
using absl::Duration;
using absl::Mutex;
using absl::Notification;
using absl::Time;

// The mutexes that this thread holds as a reader. Abseil has no way to ask.
std::vector<Mutex*>& HeldForReading() {
  thread_local std::vector<Mutex*> held;
  return held;
}

// Spans a call that lets go of a mutex, and takes it again in the same mode.
class Relocking {
 public:
  explicit Relocking(Mutex* mu)
      : mu_(mu), mode_(absl::c_linear_search(HeldForReading(), mu) ? __tsan_mutex_read_lock : 0) {
    __tsan_mutex_pre_unlock(mu_, mode_);
    __tsan_mutex_post_unlock(mu_, mode_);
    __tsan_mutex_pre_lock(mu_, mode_);
  }
  ~Relocking() { __tsan_mutex_post_lock(mu_, mode_, 0); }

 private:
  Mutex* const mu_;
  const unsigned mode_;
};

}  // namespace

WRAP("_ZN4absl7debian35Mutex4LockEv", void, Lock, Mutex* mu) {
  __tsan_mutex_pre_lock(mu, 0);
  RealLock(mu);
  __tsan_mutex_post_lock(mu, 0, 0);
}

WRAP("_ZN4absl7debian35Mutex7TryLockEv", bool, TryLock, Mutex* mu) {
  __tsan_mutex_pre_lock(mu, __tsan_mutex_try_lock);
  const bool locked = RealTryLock(mu);
  __tsan_mutex_post_lock(mu, __tsan_mutex_try_lock | (locked ? 0 : __tsan_mutex_try_lock_failed),
                         0);
  return locked;
}

WRAP("_ZN4absl7debian35Mutex6UnlockEv", void, Unlock, Mutex* mu) {
  __tsan_mutex_pre_unlock(mu, 0);
  RealUnlock(mu);
  __tsan_mutex_post_unlock(mu, 0);
}

WRAP("_ZN4absl7debian35Mutex8LockWhenERKNS0_9ConditionE", void, LockWhen, Mutex* mu,
     const Condition& condition) {
  __tsan_mutex_pre_lock(mu, 0);
  RealLockWhen(mu, condition);
  __tsan_mutex_post_lock(mu, 0, 0);
}

WRAP("_ZN4absl7debian35Mutex10ReaderLockEv", void, ReaderLock, Mutex* mu) {
  __tsan_mutex_pre_lock(mu, __tsan_mutex_read_lock);
  RealReaderLock(mu);
  __tsan_mutex_post_lock(mu, __tsan_mutex_read_lock, 0);
  HeldForReading().push_back(mu);
}

WRAP("_ZN4absl7debian35Mutex12ReaderUnlockEv", void, ReaderUnlock, Mutex* mu) {
  std::erase(HeldForReading(), mu);
  __tsan_mutex_pre_unlock(mu, __tsan_mutex_read_lock);
  RealReaderUnlock(mu);
  __tsan_mutex_post_unlock(mu, __tsan_mutex_read_lock);
}

WRAP("_ZN4absl7debian319ReleasableMutexLock7ReleaseEv", void, Release,
     absl::ReleasableMutexLock* lock) {
  static_assert(sizeof(*lock) == sizeof(void*));
  Mutex* const mu = *reinterpret_cast<Mutex**>(lock);  // Its one member, which is private.
  __tsan_mutex_pre_unlock(mu, 0);
  RealRelease(lock);
  __tsan_mutex_post_unlock(mu, 0);
}

WRAP("_ZN4absl7debian35MutexD1Ev", void, Destroy, Mutex* mu) {
  RealDestroy(mu);
  __tsan_mutex_destroy(mu, __tsan_mutex_not_static);
}

WRAP("_ZN4absl7debian35Mutex5AwaitERKNS0_9ConditionE", void, Await, Mutex* mu,
     const Condition& condition) {
  const Relocking relocking(mu);
  RealAwait(mu, condition);
}

WRAP("_ZN4absl7debian35Mutex16AwaitWithTimeoutERKNS0_9ConditionENS0_8DurationE", bool, AwaitFor,
     Mutex* mu, const Condition& condition, Duration timeout) {
  const Relocking relocking(mu);
  return RealAwaitFor(mu, condition, timeout);
}

WRAP("_ZN4absl7debian35Mutex17AwaitWithDeadlineERKNS0_9ConditionENS0_4TimeE", bool, AwaitUntil,
     Mutex* mu, const Condition& condition, Time deadline) {
  const Relocking relocking(mu);
  return RealAwaitUntil(mu, condition, deadline);
}

WRAP("_ZN4absl7debian37CondVar4WaitEPNS0_5MutexE", void, Wait, CondVar* changed, Mutex* mu) {
  const Relocking relocking(mu);
  RealWait(changed, mu);
}

WRAP("_ZN4absl7debian37CondVar15WaitWithTimeoutEPNS0_5MutexENS0_8DurationE", bool, WaitFor,
     CondVar* changed, Mutex* mu, Duration timeout) {
  const Relocking relocking(mu);
  return RealWaitFor(changed, mu, timeout);
}

WRAP("_ZN4absl7debian37CondVar16WaitWithDeadlineEPNS0_5MutexENS0_4TimeE", bool, WaitUntil,
     CondVar* changed, Mutex* mu, Time deadline) {
  const Relocking relocking(mu);
  return RealWaitUntil(changed, mu, deadline);
}

WRAP("_ZN4absl7debian312Notification6NotifyEv", void, Notify, Notification* event) {
  __tsan_release(event);
  // HasBeenNotified is inline, and acquires the flag that follows the mutex.
  __tsan_release(reinterpret_cast<char*>(event) + sizeof(Mutex));
  RealNotify(event);
}

WRAP("_ZNK4absl7debian312Notification19WaitForNotificationEv", void, AwaitEvent,
     Notification* event) {
  RealAwaitEvent(event);
  __tsan_acquire(event);
}

WRAP("_ZNK4absl7debian312Notification30WaitForNotificationWithTimeoutENS0_8DurationE", bool,
     AwaitEventFor, Notification* event, Duration timeout) {
  const bool notified = RealAwaitEventFor(event, timeout);
  if (notified) __tsan_acquire(event);
  return notified;
}

WRAP("_ZN4absl7debian315BlockingCounter14DecrementCountEv", bool, CountDown,
     BlockingCounter* counter) {
  __tsan_release(counter);
  return RealCountDown(counter);
}

WRAP("_ZN4absl7debian315BlockingCounter4WaitEv", void, AwaitZero, BlockingCounter* counter) {
  RealAwaitZero(counter);
  __tsan_acquire(counter);
}

}  // namespace stepwell::testing
