//! The files that install the library.

use std::process::Command;

use testkit::{Fabric, in_guest, on_roce, run, shell};

use crate::library::{Library, dist};

on_roce!(pkg_config_leads_to_the_development_link);
in_guest!(the_package_switches_and_switches_back);

fn pkg_config_leads_to_the_development_link(_: Fabric) {
    let mut query = Command::new("pkg-config");
    query.env("PKG_CONFIG_PATH", dist().join("lib/pkgconfig")).args(["--libs", "librdmacm"]);
    let flags = run(&mut query).success().stdout;
    let folder = flags.split(' ').find_map(|flag| flag.strip_prefix("-L")).expect("a folder");
    assert!(flags.contains("-lrdmacm"), "{flags}");
    let link = std::fs::canonicalize(format!("{folder}/librdmacm.so")).unwrap();
    assert_eq!(link, Library::Ours.path().canonicalize().unwrap());
}

/// In a scratch system that holds only the stock library and the loader's settings.
fn the_package_switches_and_switches_back() {
    let (dist, stock) = (dist(), Library::Stock.path());
    let transcript = shell(&format!(
        r#"export DPKG_ROOT=$(mktemp -d); cd "$DPKG_ROOT"
        mkdir -p etc/ld.so.conf.d stock var/lib/dpkg
        cp -L '{stock}' stock/
        echo 'include /etc/ld.so.conf.d/*.conf' >etc/ld.so.conf
        echo /stock >etc/ld.so.conf.d/aarch64-linux-gnu.conf
        ldconfig -r .
        package() {{ dpkg --root="$DPKG_ROOT" --log=/dev/null --force-script-chrootless --force-depends "$@"; }}
        package --install '{dist}'/ucma-librdmacm_*.deb | grep 'ucma-librdmacm enable' >/dev/null
        for action in status enable disable enable; do usr/sbin/ucma-librdmacm $action; done
        package --remove ucma-librdmacm | grep '^librdmacm'"#,
        dist = dist.display(),
        stock = stock.display(),
    ));
    let folders: Vec<_> = transcript
        .lines()
        .filter_map(|line| line.split(' ').nth(2)?.strip_suffix("/librdmacm.so.1"))
        .collect();
    assert_eq!(folders, ["/stock", "/usr/lib/ucma", "/stock", "/usr/lib/ucma", "/stock"], "{transcript}");
}
