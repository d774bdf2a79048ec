// A store's home is its folder in /dev/shm. A member is a handle that keeps the folder alive.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "io/descriptor.hpp"

namespace waypost::shm {

// The files that a store's folder may hold.
inline constexpr std::string_view kControlFile = "control";
inline constexpr std::string_view kLogPrefix = "log-";
inline constexpr std::string_view kBlockPrefix = "block-";
inline constexpr std::string_view kSparePrefix = "spare-";

// A member holds a shared lock on the folder, which forked children inherit and the kernel drops
// at death. Whoever can lock it exclusively removes it.
class Home {
 public:
  // Both first remove this user's stores that have no member.
  // Others see the folder only after `furnish` has run. Throws BusyError if the name is taken.
  static Home create(const std::string& name, const std::function<void(const Home&)>& furnish);
  static Home join(const std::string& name);

  Home(Home&& other) noexcept;
  Home& operator=(Home&&) = delete;
  ~Home();

  // Ends the membership. The other functions stay safe to call afterwards.
  void leave();

  const Path& path() const { return path_; }
  Descriptor open(const std::string& file, int flags) const;
  bool contains(const std::string& file) const;
  bool rename(const std::string& from, const std::string& to) const;
  void remove(const std::string& file) const;
  std::vector<std::string> list() const;

 private:
  explicit Home(Path path);

  // Returns false if the lock is taken, or the folder is no longer at its path.
  bool lock(int operation) const;
  static void remove_if_deserted(const Path& path);
  static void sweep();

  Path path_;
  int folder_ = -1;
  int membership_ = -1;
  int error_ = 0;  // Why the folder could not be opened.
  bool member_ = false;
};

}  // namespace waypost::shm
