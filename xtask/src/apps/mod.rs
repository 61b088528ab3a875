//! Builds the programs in tests/apps, for each release, into target/apps/RELEASE.

mod source;
mod step;
mod toolchain;

use std::collections::HashSet;

use anyhow::{Result, ensure};
use xtask::places;
use xtask::release::Release;

use self::source::{Kind, Source};
use self::step::Step;
use self::toolchain::Toolchain;
use crate::shell;

/// Builds the named programs and sets, or all that the tests need if there are no names.
pub fn build(releases: &[Release], names: &[String]) -> Result<()> {
    let all = source::find_all()?;
    let chosen = choose(&all, names)?;
    let _lock = shell::lock(&places::target().join("apps/lock"))?;

    let mut code_objects = Vec::new();
    let mut objects = Vec::new();
    let mut products = Vec::new();
    for &release in releases {
        let toolchain = Toolchain::new(release)?;
        for source in chosen.iter().filter(|source| source.is_for(release)) {
            if source.kind == Kind::CodeObject {
                code_objects.extend(toolchain.code_objects(source));
                products.extend(toolchain.copy_code_object(source));
            } else {
                let embeds = |other: &&Source| {
                    other.kind == Kind::CodeObject && other.is_for(release) && source.uses(other)
                };
                objects.push(
                    toolchain.compile(source, &all.iter().filter(embeds).collect::<Vec<_>>()),
                );
                products.push(toolchain.link(source));
            }
        }
        if names.is_empty() || names.iter().any(|name| name == ROCMINFO) {
            products.push(toolchain.rocminfo());
        }
    }

    let failed: Vec<_> = [code_objects, objects, products]
        .map(without_repeats)
        .into_iter()
        .flat_map(step::run_all)
        .collect();
    ensure!(
        failed.is_empty(),
        "cannot build {failed:?}; the reasons are above"
    );
    Ok(())
}

const ROCMINFO: &str = "rocminfo";
/// The set that no test needs.
const BENCHMARKS: &str = "bench";

/// The sources that `names` mean, with the code objects and libraries that those use.
fn choose<'a>(all: &'a [Source], names: &[String]) -> Result<Vec<&'a Source>> {
    let means = |name: &String, source: &Source| {
        source.name == *name || source.path.starts_with(source::folder().join(name))
    };
    for name in names {
        let known = name == ROCMINFO || all.iter().any(|source| means(name, source));
        ensure!(known, "tests/apps has no program or set called {name}");
    }
    let is_default = |source: &Source| {
        names.is_empty() && !source.path.starts_with(source::folder().join(BENCHMARKS))
    };
    let is_named =
        |source: &Source| is_default(source) || names.iter().any(|name| means(name, source));
    let (mut chosen, mut rest): (Vec<_>, Vec<_>) = all.iter().partition(|source| is_named(source));
    while let Some(used) = rest
        .iter()
        .position(|other| chosen.iter().any(|source| source.uses(other)))
    {
        chosen.push(rest.remove(used));
    }
    Ok(chosen)
}

/// Releases that share a compiler share its output.
fn without_repeats(mut steps: Vec<Step>) -> Vec<Step> {
    let mut outputs = HashSet::new();
    steps.retain(|step| outputs.insert(step.output.clone()));
    steps
}
