%{!?python_version:%global python_version 3.12}
%{!?build_python:%global build_python python%{python_version}}
%{!?package_release:%global package_release 1}
%global install_directory /usr/lib64/slotguard
# The compiled libraries are upstream's wheels, and are packaged unchanged.
%global debug_package %{nil}
%global __strip /bin/true
%global _build_id_links none
%global __brp_mangle_shebangs %{nil}
%global __brp_compress %{nil}
%global __brp_check_rpaths %{nil}

Name:           slotguard
Version:        @VERSION@
Release:        %{package_release}%{?dist}
Summary:        Enforces the resource limits of HTCondor slots
License:        Apache-2.0 AND BSD-2-Clause AND BSD-3-Clause AND MIT AND MPL-2.0
Group:          Applications/System
Source0:        slotguard-%{version}.tar.gz
Source1:        slotguard-wheels-%{version}.tar.gz
ExclusiveArch:  @ARCHITECTURE@
BuildRequires:  python(abi) = %{python_version}
# The bundled libraries are private.
AutoReqProv:    no
Requires:       condor >= 23.9
Requires:       python(abi) = %{python_version}
Requires:       systemd
%if 0%{?rhel} != 9
Requires:       python3-condor
%endif

%description
A daemon for HTCondor execute nodes. It confines each job with cgroup v2,
measures its disk usage, and holds a violating job with a reason that its
owner can act on.

%prep
%setup -q -a 1
# On Enterprise Linux 9, python3-condor is for Python 3.9, so the wheel is bundled there.
%if 0%{?rhel} != 9
rm wheels/htcondor-*.whl
%endif

%build

%install
for wheel in wheels/*.whl; do
    %{build_python} -m zipfile -e "$wheel" %{buildroot}%{install_directory}
done
rm -rf %{buildroot}%{install_directory}/{*.data,htcondor_cli}
%{build_python} packaging/tree.py %{buildroot} %{install_directory} /usr/bin/python%{python_version}
gzip -9n %{buildroot}/usr/share/man/man8/slotguard.8
ln -s slotguard.8.gz %{buildroot}/usr/share/man/man8/slotguard-wrapper.8.gz
# No library module is run as a script.
find %{buildroot}%{install_directory} -name '*.py' -exec sed -i '1{/^#!/d}' {} +
if python%{python_version} -V 2>/dev/null; then
    python%{python_version} -m compileall -q -s %{buildroot} -p / \
        --invalidation-mode unchecked-hash %{buildroot}%{install_directory}
fi

%post -f systemd/activate.sh

%preun -f systemd/deactivate.sh
[ "$1" = 0 ] || exit 0

%postun -f systemd/forget.sh
[ "$1" = 0 ] || exit 0

%files
%license LICENSE
%doc /usr/share/doc/slotguard
%config(noreplace) /etc/condor/config.d/50-slotguard.conf
%config /etc/condor/config.d/zz-slotguard-hold.conf
/usr/bin/slotguard*
/usr/lib/systemd/*/slotguard*
/usr/share/man/man8/slotguard*
/usr/share/slotguard
%{install_directory}

%changelog
* Fri Jan 08 2027 slotguard maintainers <root@localhost> - @VERSION@-1
- See CHANGELOG.md in the source.
