// Rust panics, through the standard library as a module of its own and in one static program.
// build: rustc -O -C prefer-dynamic -C rpath $IN -o $OUT
// build: rustc -C target-feature=+crt-static $IN -o $OUT
// harden: train
// harden: --mask-all

use std::collections::HashMap;
use std::sync::{Arc, Mutex, mpsc};

struct Loud(u8);

impl Drop for Loud {
    fn drop(&mut self) {
        println!("dropped {}", self.0);
    }
}

fn main() {
    let arguments: Vec<String> = std::env::args().collect();
    let key = std::fs::read(&arguments[1]).unwrap();
    let counts: HashMap<usize, u8> = key.iter().map(|byte| byte.rotate_left(3)).enumerate().collect();
    println!("{}", counts[&7]);
    if arguments.len() < 3 {
        return;
    }
    std::panic::set_hook(Box::new(|_| {}));
    let caught = std::panic::catch_unwind(|| {
        let _guard = Loud(key[0]);
        key[usize::from(key[1]) + 32]
    });
    println!("{:?}", caught.unwrap_err().downcast_ref::<String>());

    let (total, (sender, receiver)) = (Arc::new(Mutex::new(0u64)), mpsc::channel::<u8>());
    let worker = std::thread::spawn({
        let total = total.clone();
        move || {
            let mut total = total.lock().unwrap();
            *total = receiver.iter().map(u64::from).sum();
            panic!("poisoned");
        }
    });
    key.iter().cycle().take(10_000).for_each(|&byte| sender.send(byte).unwrap());
    drop(sender);
    println!("{} {}", worker.join().is_err(), total.lock().unwrap_err().into_inner());
    panic!("ends with status 101");
}
