"""cgroup v2, /proc and block devices. Has no knowledge of HTCondor."""
