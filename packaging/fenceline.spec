# git archive --prefix=fenceline-0.1.0/ -o ~/rpmbuild/SOURCES/fenceline-0.1.0.tar.gz HEAD
# rpmbuild -bb packaging/fenceline.spec --define 'slurm_source DIR' --define 'slurm_version 24.11.5'

%{!?slurm_source:%{error:name a Slurm source tree with --define 'slurm_source DIR'}}
%{!?slurm_version:%{error:name the version of Slurm with --define 'slurm_version X.Y.Z'}}

%global debug_package %{nil}
# The plugin's libraries are private.
%global __provides_exclude_from ^%{_libdir}/fenceline/

Name:           fenceline
Version:        0.1.0
Release:        1.slurm%{slurm_version}%{?dist}
Summary:        PMIx plugin for Slurm %{slurm_version}
License:        GPL-2.0-or-later
Source0:        %{name}-%{version}.tar.gz

BuildRequires:  cargo, clang-devel, gcc, hwloc-devel, make, pkgconfig(pmix) >= 4.2
Requires:       slurm = %{slurm_version}
Requires:       pmix >= 4.2

%description
Fenceline serves srun --mpi=pmix in place of Slurm's own plugin. Installing it
changes nothing until PluginDir in slurm.conf names its directory.

%prep
%setup -q

%build
make -o setup-build plugin SLURM_SOURCE='%{slurm_source}' SLURM_VERSION='%{slurm_version}'

%install
make install DESTDIR='%{buildroot}' PREFIX='%{_prefix}' LIBDIR='%{_libdir}'

%files
%license LICENSE
%{_bindir}/fenceline
%{_prefix}/sbin/fenceline-rebuild-glue
%{_libdir}/fenceline/
%{_mandir}/man1/fenceline*.1*
%{_mandir}/man8/fenceline-rebuild-glue.8*
%{_datadir}/bash-completion/completions/fenceline
%{_datadir}/fish/vendor_completions.d/fenceline.fish
%{_datadir}/zsh/site-functions/_fenceline
%doc %{_datadir}/doc/fenceline/
