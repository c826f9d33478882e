//! The examples, and rdma-core's own client and server.

use std::fs;
use std::process::Command;

use testkit::{Child, Fabric, Hidden, example, free_port, hiding, on_both, run};
use ucma::net::{Connection, Listener};

use crate::support::pattern;

on_both!(the_key_value_store_is_read_by_one_sided_rdma, it_talks_to_the_stock_server_and_client);
on_both!(files_arrive_whole_and_names_stay_in_the_folder, scattered_blocks_move_between_slabs);
on_both!(guest: the_echo_client_gets_its_messages_back_from_both_servers_without_librdmacm);

fn serve(mut command: Command) -> (Child, String) {
    let mut server = Child::spawn(&mut command);
    let address = server.wait_for_line("listening on ").replace("listening on ", "");
    (server, address)
}

fn the_echo_client_gets_its_messages_back_from_both_servers_without_librdmacm(fabric: Fabric) {
    for name in ["echo_server", "tokio_server", "mio_server"] {
        let (_server, address) =
            serve(hiding(&[Hidden::Librdmacm], example(name).arg(fabric.v4(0).to_string())));
        let output = run(&mut hiding(&[Hidden::Librdmacm], example("echo_client").arg(address))).success();
        assert!(output.stdout.contains("4096 B came back unchanged"), "{output:?}");
    }
}

fn the_key_value_store_is_read_by_one_sided_rdma(fabric: Fabric) {
    let mut command = example("key_value");
    command.args(["serve", &fabric.v4(0).to_string()]);
    let (_server, address) = serve(command);
    run(example("key_value").args(["put", &address, "colour", "blue"])).assert_success();
    assert_eq!(run(example("key_value").args(["get", &address, "colour"])).success().stdout, "blue\n");
    assert!(run(example("key_value").args(["get", &address, "shape"])).stderr.contains("no such key"));
}

fn scattered_blocks_move_between_slabs(fabric: Fabric) {
    let mut command = example("scattered_blocks");
    command.args(["serve", &fabric.v4(0).to_string()]);
    let (_server, address) = serve(command);
    let output = run(example("scattered_blocks").args(["fetch", &address, "300"])).success();
    assert_eq!(output.stdout, "300 blocks are in place\n");
}

fn files_arrive_whole_and_names_stay_in_the_folder(fabric: Fabric) {
    let root = std::env::temp_dir().join(format!("ucma-file-transfer-{}", std::process::id()));
    let (folder, original, copy) = (root.join("served"), root.join("original"), root.join("copy"));
    fs::create_dir_all(&folder).unwrap();
    let (_server, address) = {
        let mut command = example("file_transfer");
        command.args(["serve", &fabric.v4(0).to_string()]).arg(&folder);
        serve(command)
    };
    let client =
        |verb, name, file| run(example("file_transfer").args([verb, address.as_str(), name]).arg(file));

    for contents in [Vec::new(), pattern(1, 600_001)] {
        fs::write(&original, &contents).unwrap();
        client("put", "data", &original).assert_success();
        client("get", "data", &copy).assert_success();
        assert!(fs::read(folder.join("data")).unwrap() == contents && fs::read(&copy).unwrap() == contents);
    }

    fs::remove_file(&copy).unwrap();
    std::os::unix::fs::symlink(&original, folder.join("link")).unwrap();
    for (verb, name, file, reason) in [
        ("put", "../copy", &original, "a name must not"),
        ("get", original.to_str().unwrap(), &copy, "a name must not"),
        ("get", "link", &copy, "symbolic links"),
    ] {
        let output = client(verb, name, file);
        assert!(output.stderr.contains(reason), "{output:?}");
    }
    assert_eq!(fs::read_dir(&root).unwrap().count(), 2, "only the folder and the original are left");
    fs::remove_dir_all(&root).unwrap();
}

/// Each sends 16 bytes, the client first.
fn it_talks_to_the_stock_server_and_client(fabric: Fabric) {
    let stock = |program: &str, port: u16| {
        Child::spawn(Command::new(program).args([
            "-s",
            &fabric.v4(0).ip().to_string(),
            "-p",
            &port.to_string(),
        ]))
    };
    let port = free_port();
    let mut server = stock("rdma_server", port);
    server.wait_until_listening(port);
    let connection = Connection::connect(fabric.v4(port)).unwrap();
    connection.send(&[1; 16]).unwrap();
    assert_eq!(connection.recv().unwrap().len(), 16);
    connection.close().unwrap();
    assert!(server.wait().success().stdout.contains("rdma_server: end 0"));

    let listener = Listener::bind(fabric.v4(0)).unwrap();
    let client = stock("rdma_client", listener.local_addr().port());
    let connection = listener.accept().unwrap();
    assert_eq!(connection.recv().unwrap().len(), 16);
    connection.send(&[2; 16]).unwrap();
    assert!(client.wait().success().stdout.contains("rdma_client: end 0"));
}
