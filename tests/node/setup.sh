# Create swap and two scratch disks: XFS on a partition, ext4 on a device-mapper volume.
mkswap -q /dev/vdd
swapon /dev/vdd
echo , | sfdisk -q --lock /dev/vdb
udevadm settle  # udev removes the new partition and adds it again.
mkfs.xfs -q -K -c options=/usr/share/xfsprogs/mkfs/lts_5.10.conf /dev/vdb1
dmsetup create scratch --table "0 $(blockdev --getsz /dev/vdc) linear /dev/vdc 0"
mkfs.ext4 -q -E nodiscard,lazy_journal_init=1 /dev/mapper/scratch
mount --mkdir /dev/vdb1 /xfs
mount --mkdir -o noinit_itable /dev/mapper/scratch /ext4
install -d -o condor -g condor /xfs/condor /xfs/own /ext4/condor /ext4/own
install -d -m 1777 /var/lib/jobs
