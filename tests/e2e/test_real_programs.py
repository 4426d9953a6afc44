"""Real programs at 90% of their disk limit, beside a job that keeps growing."""

import pytest

from tests.node.real_programs import PROGRAMS
from tests.node.tools import install_tools

from .cases import assert_completes

pytestmark = [pytest.mark.on("forky"), pytest.mark.soak]
LIMIT_MIB = 100
GROW_AND_RESTART = """
    print_line("ready")
    while True:
        for batch in range(200):
            create_files(4, 512 << 10, f"{batch}-")
            time.sleep(0.2)
        os.system("rm *-*")
"""
RUN_PROGRAM = """
    import subprocess
    report_interruptions()
    wait_for_limits()
    os.close(write_file("padding", {padding_mib}))
    os.mkdir("work")
    environment = {{"PATH": "/usr/bin"}}
    sys.exit(subprocess.run(["sh", "-ec", {script!r}], cwd="work", env=environment).returncode)
"""


@pytest.fixture(scope="module", autouse=True)
def tools(pool):
    install_tools(pool, "build")


@pytest.fixture(scope="module", autouse=True)
def growing_job(pool, tools):
    pool.submit_job(GROW_AND_RESTART, request_disk="2G").wait_for_output()


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_near_its_limit_is_unaffected(pool, name):
    directory = f"/xfs/reference-{name}"  # not a sandbox
    pool.run_script(f"install -d -o alice {directory}")
    expected_output = pool.run_script(f"cd {directory}\n{PROGRAMS[name]}", user="alice")
    used_mib = int(pool.run_script(f"du -sm {directory}; rm -rf {directory}").split()[0])
    code = RUN_PROGRAM.format(padding_mib=LIMIT_MIB * 9 // 10 - used_mib, script=PROGRAMS[name])
    job = pool.submit_job(code, request_disk=f"{LIMIT_MIB}M", request_memory="1G")
    assert_completes(job)
    assert expected_output
    assert job.read_output() == expected_output  # A freeze would add "interrupted".
