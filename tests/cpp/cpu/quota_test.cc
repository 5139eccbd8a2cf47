#include "cpu/quota.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <string>

namespace seqkern::test {
namespace {

// A folder that stands for the root of the file system.
class Quota : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text << "\n";
  }

  void join_version_2(const std::string& group, const std::string& top = "/") const {
    write("proc/self/cgroup", "0::" + group);
    write("proc/self/mountinfo", "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 22 0:26 " + top +
                                     " /sys/fs/cgroup rw,nosuid shared:4 master:1 - cgroup2 cgroup2 rw");
  }

  // As on a host that has both versions, with the controllers in the first.
  void join_version_1(const std::string& group, const std::string& top) const {
    write("proc/self/cgroup", "5:cpuset:/elsewhere\n4:cpu,cpuacct:" + group + "\n0::/");
    write("proc/self/mountinfo",
          "31 30 0:27 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
          "32 30 0:28 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
          "33 30 0:29 " +
              top + " /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct");
  }

  void limit_version_1(const std::string& folder, const std::string& quota) const {
    write("sys/fs/cgroup/cpu,cpuacct/" + folder + "cpu.cfs_quota_us", quota);
    write("sys/fs/cgroup/cpu,cpuacct/" + folder + "cpu.cfs_period_us", "50000");
  }

  std::optional<int> cores() const { return cpu::quota_in_cores(root_); }

 private:
  std::filesystem::path root_ = testing::TempDir() + "seqkern_quota_" + std::to_string(getpid());
};

TEST_F(Quota, IsAbsentWithoutTheFiles) {
  EXPECT_EQ(cores(), std::nullopt);
  join_version_2("/");
  EXPECT_EQ(cores(), std::nullopt);
}

TEST_F(Quota, IsRoundedUpToWholeCores) {
  join_version_2("/");
  for (const auto& [text, expected] :
       {std::pair{"200000 100000", 2}, {"250000 100000", 3}, {"1000 100000", 1}}) {
    write("sys/fs/cgroup/cpu.max", text);
    EXPECT_EQ(cores(), expected) << text;
  }
}

TEST_F(Quota, IsAbsentWhereTheFileNamesNone) {
  join_version_2("/");
  for (const char* text : {"max 100000", "", "100000", "100000 0", "0 100000", "17592186044415 1000"}) {
    write("sys/fs/cgroup/cpu.max", text);
    EXPECT_EQ(cores(), std::nullopt) << text;
  }
}

TEST_F(Quota, IsTheTightestOfTheGroupsAbove) {
  join_version_2("/pods/pod:1/app");
  write("sys/fs/cgroup/pods/other/cpu.max", "100000 100000");
  write("sys/fs/cgroup/pods/cpu.max", "800000 100000");
  write("sys/fs/cgroup/pods/pod:1/app/cpu.max", "max 100000");
  EXPECT_EQ(cores(), 8);
  write("sys/fs/cgroup/pods/pod:1/cpu.max", "300000 100000");
  write("sys/fs/cgroup/pods/pod:1/app/cpu.max", "400000 100000");
  EXPECT_EQ(cores(), 3);
}

TEST_F(Quota, IsFoundUnderAMountOfPartOfTheTree) {
  join_version_2(R"(/my\x2dbox 1/app)", R"(/my\134x2dbox\0401)");
  write("sys/fs/cgroup/app/cpu.max", "500000 100000");
  EXPECT_EQ(cores(), 5);
}

TEST_F(Quota, OfAMountThatDoesNotHoldTheProcessIsIgnored) {
  write("sys/fs/cgroup/cpu.max", "100000 100000");
  join_version_2("/box2", "/box");
  EXPECT_EQ(cores(), std::nullopt);
  join_version_2("/../outside");
  EXPECT_EQ(cores(), std::nullopt);
}

TEST_F(Quota, OfVersion1IsReadInAContainer) {
  join_version_1("/docker/abc", "/docker/abc");
  limit_version_1("", "-1");
  EXPECT_EQ(cores(), std::nullopt);
  limit_version_1("", "75000");
  EXPECT_EQ(cores(), 2);
}

TEST_F(Quota, OfVersion1IsTheTightestOfTheGroupsAbove) {
  join_version_1("/jobs/mine", "/");
  limit_version_1("jobs/", "300000");
  limit_version_1("jobs/mine/", "-1");
  limit_version_1("elsewhere/", "50000");
  EXPECT_EQ(cores(), 6);
}

}  // namespace
}  // namespace seqkern::test
