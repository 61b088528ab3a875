//! Knows a container by its cgroup, and its name by the files of its engine. No daemon is asked.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail, ensure};
use gpu_trace_model::container::{Container, is_hash};
use serde_json::Value;

use super::{cgroups, processes};

/// How engines name the systemd scope of a container.
const SCOPES: [&str; 6] = [
    "docker-",
    "libpod-",
    "cri-containerd-",
    "crio-",
    "nerdctl-",
    "containerd-",
];
/// The folders in which engines make cgroups themselves. containerd's is its namespace.
const PARENTS: [&str; 4] = ["docker", "default", "k8s.io", "moby"];

pub fn container_of(pid: u32) -> Option<Container> {
    let id = cgroups(pid).iter().find_map(|path| ids_in(path).pop())?;
    Some(Container {
        name: names(Path::new("/"), &id).into_iter().next(),
        id,
    })
}

/// The containers that a cgroup lies in, outermost first.
fn ids_in(cgroup: &Path) -> Vec<String> {
    let parts: Vec<_> = cgroup
        .iter()
        .skip(1)
        .map(|part| part.to_string_lossy())
        .collect();
    let id_at = |(depth, part): (usize, &std::borrow::Cow<str>)| {
        // Kubernetes with containerd can also have `SLICE:cri-containerd:ID`.
        let name = part.rsplit(':').next()?.trim_end_matches(".scope");
        let scoped = SCOPES
            .iter()
            .find_map(|scope| name.strip_prefix(scope))
            .filter(|id| !id.starts_with("conmon-"));
        let bare = is_hash(name) || depth == 1 && PARENTS.contains(&&*parts[0]);
        scoped.or(bare.then_some(name)).map(String::from)
    };
    parts.iter().enumerate().filter_map(id_at).collect()
}

pub fn is_in(cgroup: &Path, id: &str) -> bool {
    ids_in(cgroup).iter().any(|found| found == id)
}

/// The ids of the running containers that `wanted` means: several, if it names a pod.
pub fn find(wanted: &str) -> Result<Vec<String>> {
    let paths = processes().flat_map(|process| cgroups(process.pid as u32));
    choose(
        Path::new("/"),
        &paths.flat_map(|path| ids_in(&path)).collect(),
        wanted,
    )
}

fn choose(root: &Path, running: &BTreeSet<String>, wanted: &str) -> Result<Vec<String>> {
    let is_named =
        |id: &&String| *id == wanted || names(root, id).iter().any(|name| name == wanted);
    let named: Vec<_> = running.iter().filter(is_named).cloned().collect();
    if !named.is_empty() {
        return Ok(named);
    }
    let begun: Vec<_> = running
        .iter()
        .filter(|id| !wanted.is_empty() && id.starts_with(wanted))
        .cloned()
        .collect();
    ensure!(
        begun.len() < 2,
        "the ids of {} containers begin with {wanted}; give more of it",
        begun.len()
    );
    if begun.is_empty() {
        let shown = |id: &String| {
            Container {
                id: id.clone(),
                name: names(root, id).into_iter().next(),
            }
            .to_string()
        };
        let known = if running.is_empty() {
            "none".into()
        } else {
            Vec::from_iter(running.iter().map(shown)).join(", ")
        };
        bail!(
            "no running container is called {wanted} (running: {known}); names need root, or else use -p PID"
        );
    }
    Ok(begun)
}

/// What the engines whose files are below `root` call a container, the most telling name first.
fn names(root: &Path, id: &str) -> Vec<String> {
    let json = |path: PathBuf| serde_json::from_slice::<Value>(&fs::read(path).ok()?).ok();
    let docker = || {
        let settings = json(root.join("etc/docker/daemon.json")).unwrap_or_default();
        let data = settings["data-root"]
            .as_str()
            .unwrap_or("/var/lib/docker")
            .trim_start_matches('/');
        let config = json(
            root.join(data)
                .join("containers")
                .join(id)
                .join("config.v2.json"),
        )?;
        Some(vec![
            config["Name"].as_str()?.trim_start_matches('/').to_owned(),
        ])
    };
    let podman = || {
        let own = std::env::home_dir().map(|home| home.join(".local/share"));
        [Some(root.join("var/lib")), own]
            .into_iter()
            .flatten()
            .find_map(|data| {
                let all = json(data.join("containers/storage/overlay-containers/containers.json"))?;
                serde_json::from_value(
                    all.as_array()?.iter().find(|entry| entry["id"] == id)?["names"].clone(),
                )
                .ok()
            })
    };
    // The kubelet links each container's log as POD_NAMESPACE_CONTAINER-ID.log.
    let kubernetes = || {
        fs::read_dir(root.join("var/log/containers"))
            .ok()?
            .flatten()
            .find_map(|entry| {
                let file = entry.file_name().into_string().ok()?;
                let mut parts = file.strip_suffix(&format!("-{id}.log"))?.splitn(3, '_');
                let pod = parts.next()?;
                let container = parts.nth(1)?;
                Some(vec![
                    format!("{pod}/{container}"),
                    pod.to_owned(),
                    container.to_owned(),
                ])
            })
    };
    docker()
        .or_else(podman)
        .or_else(kubernetes)
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_engine_is_known_by_its_cgroup() {
        let id = "7f3a".repeat(16);
        for path in [
            "/docker/ID",
            "/system.slice/docker-ID.scope",
            "/machine.slice/libpod-ID.scope/container",
            "/libpod_parent/libpod-ID",
            "/default/ID",
            "/kubepods/burstable/pod1-2/ID",
            "/kubepods.slice/kubepods-pod1_2.slice/cri-containerd-ID.scope",
            "/kubepods.slice/kubepods-pod1_2.slice/crio-ID.scope",
            "/system.slice/containerd.service/kubepods-pod1_2.slice:cri-containerd:ID",
        ] {
            assert_eq!(
                ids_in(Path::new(&path.replace("ID", &id))),
                [id.as_str()],
                "{path}"
            );
        }
        assert_eq!(ids_in(Path::new("/default/trainer")), ["trainer"]);
        for path in [
            "/",
            "/system.slice/docker.service",
            "/machine.slice/libpod-conmon-ID.scope",
        ] {
            assert!(
                ids_in(Path::new(&path.replace("ID", &id))).is_empty(),
                "{path}"
            );
        }
    }

    #[test]
    fn a_container_is_found_by_name_or_by_the_start_of_its_id() {
        let root = tempfile::tempdir().unwrap();
        let put = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        put(
            "var/lib/docker/containers/aa1/config.v2.json",
            r#"{"Name": "/train"}"#,
        );
        put(
            "var/lib/containers/storage/overlay-containers/containers.json",
            r#"[{"id": "aa2", "names": ["serve"]}]"#,
        );
        put("var/log/containers/job-0_ml_main-b1.log", "");
        put("var/log/containers/job-0_ml_side-car-b2.log", "");
        let running = ["aa1", "aa2", "b1", "b2", "cafe"].map(String::from).into();
        let find = |wanted| {
            choose(root.path(), &running, wanted)
                .map_or_else(|e| e.to_string(), |ids| ids.join(" "))
        };
        assert_eq!(
            ["train", "serve", "job-0", "side-car", "ca"].map(find),
            ["aa1", "aa2", "b1 b2", "b2", "cafe"]
        );
        assert!(find("aa").contains("2 containers"));
        assert!(find("other").contains("train, serve, job-0/main"));
    }
}
