import subprocess
import sys
import zipfile

from tests.node.image import PROJECT


def test_wheel_from_git_url_contains_unit_and_drop_in(tmp_path):
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "-w", tmp_path, f"git+file://{PROJECT}"], check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    member_names = zipfile.ZipFile(wheel).namelist()
    assert "slotguard/data/systemd/slotguard.service" in member_names
    assert "slotguard/data/config/zz-slotguard-hold.conf" in member_names
