#include "store/home.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <memory>
#include <thread>
#include <utility>

#include "io/process.hpp"
#include "value/messages.hpp"

namespace waypost::shm {
namespace {

constexpr const char* kSharedMemory = "/dev/shm";
constexpr int kFolderFlags = O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;

// A dash and the name follow it, or a dot for a folder that is being made or removed.
std::string user_prefix() { return compose("waypost-{}", ::geteuid()); }

Path scratch_folder() { return Path(kSharedMemory) / (user_prefix() + "." + random_id()); }

Path path_of_store(const std::string& name) {
  constexpr std::size_t kLongest = 200;
  if (name.empty() || name.size() > kLongest ||
      name.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
    fail<UsageError>("{} cannot name a store; use 1 to {} bytes and no slash", quote(name),
                     kLongest);
  }
  return Path(kSharedMemory) / (user_prefix() + "-" + name);
}

std::vector<std::string> names_in(int parent, const char* folder) {
  std::vector<std::string> names;
  const int number = ::openat(parent, folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (DIR* stream = number < 0 ? nullptr : ::fdopendir(number)) {
    while (const dirent* entry = ::readdir(stream)) {
      if (const std::string_view name = entry->d_name; name != "." && name != "..") {
        names.emplace_back(name);
      }
    }
    ::closedir(stream);
  }
  return names;
}

bool is_store_file(const std::string& name) {
  return name == kControlFile || name.starts_with(kLogPrefix) || name.starts_with(kBlockPrefix) ||
         name.starts_with(kSparePrefix);
}

}  // namespace

Home::Home(Path path) : path_(std::move(path)), folder_(::open(path_.c_str(), kFolderFlags)) {
  struct stat status {};
  if (folder_ < 0 || ::fstat(folder_, &status) != 0) {
    error_ = errno;
  } else if (status.st_uid != ::geteuid() || (status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    error_ = EPERM;  // Values are unpickled, so nobody else may have put them there.
  } else {
    membership_ = ::openat(folder_, ".", kFolderFlags);
    error_ = membership_ < 0 ? errno : 0;
  }
}

Home::Home(Home&& other) noexcept
    : path_(std::move(other.path_)),
      folder_(std::exchange(other.folder_, -1)),
      membership_(std::exchange(other.membership_, -1)),
      member_(std::exchange(other.member_, false)) {}

Home::~Home() {
  try {
    leave();
  } catch (const std::exception&) {  // The next store to be opened sweeps it.
  }
  if (folder_ >= 0) {
    ::close(folder_);
  }
}

Home Home::create(const std::string& name, const std::function<void(const Home&)>& furnish) {
  const Path target = path_of_store(name);
  // Only a race with another process's sweep takes a second try.
  constexpr int kTries = 200;
  for (int tries = 0; tries < kTries; ++tries) {
    sweep();
    const Path scratch = scratch_folder();
    if (::mkdir(scratch.c_str(), S_IRWXU) != 0) {
      throw IoError(errno, target, "could not create a store");
    }
    Home home(scratch);
    if (home.error_ != 0 && home.error_ != ENOENT) {
      ::rmdir(scratch.c_str());
      throw IoError(home.error_, target, "could not create a store");
    }
    home.member_ = home.lock(LOCK_SH);
    if (!home.member_) {
      continue;
    }
    furnish(home);
    if (::rename(scratch.c_str(), target.c_str()) == 0) {
      home.path_ = target;
      return home;
    }
    if (errno != ENOTEMPTY && errno != EEXIST) {
      throw IoError(errno, target, "could not create a store");
    }
    if (const Home other(target); other.error_ == EPERM || other.lock(LOCK_SH)) {
      break;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  fail<BusyError>("a store named {} is in use; join it with SharedStore.open, or pick another name",
                  quote(name));
}

Home Home::join(const std::string& name) {
  const Path path = path_of_store(name);
  sweep();
  Home home(path);
  if (home.error_ != 0 && home.error_ != ENOENT) {
    throw IoError(home.error_, path, "could not open a store that belongs to this user alone");
  }
  home.member_ = home.lock(LOCK_SH);
  if (!home.member_) {
    throw IoError(ENOENT, path,
                  compose("there is no store named {}. A store lives on one machine, for one user, "
                          "while a handle to it is open, so keep the first one open",
                          quote(name)));
  }
  return home;
}

bool Home::lock(int operation) const {
  struct stat held {};
  struct stat named {};
  return error_ == 0 && ::flock(membership_, operation | LOCK_NB) == 0 &&
         ::fstat(folder_, &held) == 0 && ::lstat(path_.c_str(), &named) == 0 &&
         held.st_ino == named.st_ino;
}

void Home::leave() {
  if (membership_ >= 0) {
    ::close(std::exchange(membership_, -1));  // Unlocking would also end a forked child's share.
  }
  if (std::exchange(member_, false)) {
    remove_if_deserted(path_);
  }
}

void Home::remove_if_deserted(const Path& path) {
  const Home home(path);
  if (!home.lock(LOCK_EX) || !std::ranges::all_of(home.list(), is_store_file)) {
    return;
  }
  // The name goes first, so that nobody joins half a store if this process is killed.
  const Path trash = scratch_folder();
  if (::rename(path.c_str(), trash.c_str()) != 0) {
    return;
  }
  // Another thread may be adding a file through a handle that was just closed.
  for (int tries = 0; tries < 10; ++tries) {
    for (const std::string& file : home.list()) {
      home.remove(file);
    }
    if (::rmdir(trash.c_str()) == 0 || errno != ENOTEMPTY) {
      return;
    }
  }
}

void Home::sweep() {
  const std::string prefix = user_prefix();
  for (const std::string& name : names_in(AT_FDCWD, kSharedMemory)) {
    if (name.starts_with(prefix + "-") || name.starts_with(prefix + ".")) {
      remove_if_deserted(Path(kSharedMemory) / name);
    }
  }
}

Descriptor Home::open(const std::string& file, int flags) const { return {folder_, file, flags}; }

bool Home::contains(const std::string& file) const {
  struct stat status {};
  return ::fstatat(folder_, file.c_str(), &status, 0) == 0;
}

bool Home::rename(const std::string& from, const std::string& to) const {
  return ::renameat(folder_, from.c_str(), folder_, to.c_str()) == 0;
}

void Home::remove(const std::string& file) const { ::unlinkat(folder_, file.c_str(), 0); }

std::vector<std::string> Home::list() const { return names_in(folder_, "."); }

}  // namespace waypost::shm
