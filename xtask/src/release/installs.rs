//! `cargo xtask installs`: installs the project in each way that users do, outside the checkout, and makes a
//! connection with each result in the guest.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::Result;

use crate::guest::{self, Guest};
use crate::process::{Run, quote, step};
use crate::{cargo, dist, packages, paths, test};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const PUBLIC_CRATES: [&str; 6] =
    ["ucma", "ucma-cli", "ucma-sideway", "ucma-sim", "ucma-sim-kernel", "ucma-transfer"];

pub fn run() -> Result<ExitCode> {
    test::install_packages()?;
    packages::install(&["git"])?;
    let scratch = paths::Scratch::new()?;
    let projects = scratch.path();
    // The guest has a /tmp of its own, so the programs go where it can see them.
    let built = paths::build()?.with_file_name("installs");
    let repository = format!("file://{}", repository(projects)?.display());

    step("Publishing, as a dry run", || publish(projects, &built))?;
    let unpacked = |name: &str| format!("path = {:?}", projects.join(format!("{name}-{VERSION}")));
    let git = format!("git = {repository:?}");
    step("Building new projects on the packages and on the git repository", || {
        new_project(projects, "from_package", [&unpacked("ucma"), &unpacked("ucma-sideway")], &built)?;
        new_project(projects, "from_git", [&git, &git], &built)
    })?;
    step("Testing new projects on the simulator", || {
        let packages = ["ucma", "ucma-sim", "ucma-sim-kernel"].map(unpacked);
        test_on_simulator(projects, "simulated_package", packages.each_ref().map(String::as_str), &built)?;
        test_on_simulator(projects, "simulated_git", [&git, &git, &git], &built)
    })?;
    step("Installing the program from its package and from the git repository", || {
        let install = |root: &str| {
            let mut install = outside("install", projects, &built);
            install.args(["--debug", "--force", "--root"]).arg(built.join(root));
            install
        };
        // The package's lock file expects the library in the registry, so it cannot be `--locked`.
        let patches = ["ucma", "ucma-transfer"]
            .map(|name| format!("--config=patch.crates-io.{name}.{}", unpacked(name)));
        install("from_package").args(patches).arg(format!("--path=ucma-cli-{VERSION}")).run()?;
        install("from_git").args(["--locked", "--git", &repository, "ucma-cli"]).run()
    })?;
    let dist = step("Building the Debian package", dist::build)?;

    let mut connect = Command::new("bash");
    let script = format!(
        "built={} dist={} address={}\n{}",
        quote(&built),
        quote(&dist),
        guest::ROCE_ADDRESS,
        include_str!("installs.sh")
    );
    connect.args(["-euc", &script]);
    Guest::prepare(guest::Options::default())?.run(&connect).map(ExitCode::from)
}

/// A cargo command that sees nothing of the workspace.
fn outside(subcommand: &str, folder: &Path, built: &Path) -> Command {
    let mut command = cargo::command(subcommand);
    command.current_dir(folder).env("CARGO_TARGET_DIR", built);
    command.env("CARGO_PROFILE_DEV_OPT_LEVEL", "0").env("CARGO_PROFILE_DEV_DEBUG", "false");
    command
}

/// A repository of the files as they are now. The checkout's own may be shallow, or absent.
fn repository(parent: &Path) -> Result<PathBuf> {
    let repository = parent.join("repository");
    let script = r#"git init --quiet "$0" && export GIT_DIR="$0/.git" GIT_WORK_TREE=. && git add --all &&
        git -c user.name=xtask -c user.email= -c commit.gpgsign=false commit --quiet --no-verify -m Snapshot"#;
    Command::new("sh").args(["-c", script]).arg(&repository).current_dir(paths::workspace()).read()?;
    Ok(repository)
}

/// Has cargo check and build each public crate as the registry would get it, and unpacks them.
fn publish(into: &Path, built: &Path) -> Result<()> {
    let packages = PUBLIC_CRATES.map(|name| format!("--package={name}"));
    // Cargo keeps the crates of a dry run by version and build folder, and would check the last run's again.
    let alias = into.join("target");
    fs::create_dir_all(built)?;
    std::os::unix::fs::symlink(built, &alias)?;
    let mut publish = outside("publish", paths::workspace(), &alias);
    publish.args(["--dry-run", "--allow-dirty"]).args(&packages).run()?;
    outside("package", paths::workspace(), built)
        .args(["--no-verify", "--allow-dirty"])
        .args(&packages)
        .read()?;
    for name in PUBLIC_CRATES {
        let archive = built.join(format!("package/{name}-{VERSION}.crate"));
        Command::new("tar").arg("-xf").arg(archive).current_dir(into).run()?;
    }
    Ok(())
}

/// A project with the programs `NAME_server` and `NAME_client` on the library, and `NAME_sideway` on the shim.
fn new_project(parent: &Path, name: &str, [library, shim]: [&str; 2], built: &Path) -> Result<()> {
    let project = parent.join(name);
    fs::create_dir_all(project.join("src/bin"))?;
    let manifest = format!(
        "[package]\nname = {name:?}\nedition = \"2024\"\n\
         [dependencies]\nucma = {{ {library} }}\nucma-sideway = {{ {shim} }}\n\
         [patch.crates-io]\nucma = {{ {library} }}\n"
    );
    fs::write(project.join("Cargo.toml"), manifest)?;
    // With the same versions, the dry run's build of the dependencies serves.
    fs::copy(paths::workspace().join("Cargo.lock"), project.join("Cargo.lock"))?;
    for (program, example) in [
        ("server", "examples/echo_server.rs"),
        ("client", "examples/echo_client.rs"),
        ("sideway", "crates/sideway/examples/cm_with_sideway.rs"),
    ] {
        fs::copy(paths::workspace().join(example), project.join(format!("src/bin/{name}_{program}.rs")))?;
    }
    outside("build", &project, built).run()
}

/// A project with the README's program and the manual's test.
fn test_on_simulator(
    parent: &Path,
    name: &str,
    [library, simulator, kernel]: [&str; 3],
    built: &Path,
) -> Result<()> {
    let project = parent.join(name);
    fs::create_dir_all(project.join("src"))?;
    fs::create_dir_all(project.join("tests"))?;
    let manifest = format!(
        "[package]\nname = {name:?}\nedition = \"2024\"\n\
         [dependencies]\nucma = {{ {library} }}\n[dev-dependencies]\nucma-sim = {{ {simulator} }}\n\
         [patch.crates-io]\nucma = {{ {library} }}\nucma-sim-kernel = {{ {kernel} }}\n"
    );
    fs::write(project.join("Cargo.toml"), manifest)?;
    fs::copy(paths::workspace().join("Cargo.lock"), project.join("Cargo.lock"))?;
    let tests = paths::workspace().join("crates/sim/tests/sim");
    fs::copy(tests.join("readme.rs"), project.join("src/main.rs"))?;
    fs::copy(tests.join("killed_peer.rs"), project.join("tests/echo.rs"))?;
    outside("test", &project, built).run()
}
