//! The running program's own table of symbols.

use std::fs::File;
use std::os::unix::fs::FileExt;

use libc::{Elf64_Ehdr, Elf64_Shdr, Elf64_Sym};

const SHT_SYMTAB: u32 = 2;
const STT_OBJECT: u8 = 1;

pub struct Static {
    /// As the compiler has mangled it.
    pub name: String,
    pub address: usize,
    pub len: usize,
}

/// Reads a table, of numbers or of structs that hold nothing else.
unsafe fn read<T>(file: &File, offset: u64, len: usize) -> Option<Vec<T>> {
    let mut bytes = vec![0; len];
    file.read_exact_at(&mut bytes, offset).ok()?;
    // SAFETY: the chunk has the size of a `T`, and any bytes are a value of one.
    let entry = |chunk: &[u8]| unsafe { chunk.as_ptr().cast::<T>().read_unaligned() };
    Some(bytes.chunks_exact(size_of::<T>()).map(entry).collect())
}

/// Its statics, private ones too. `None` if it was stripped.
pub fn statics() -> Option<Vec<Static>> {
    let file = File::open("/proc/self/exe").ok()?;
    // SAFETY: ELF's structs are plain numbers, and `getauxval` has no preconditions.
    unsafe {
        let header = read::<Elf64_Ehdr>(&file, 0, size_of::<Elf64_Ehdr>())?.pop()?;
        let len = usize::from(header.e_shnum) * size_of::<Elf64_Shdr>();
        let sections = read::<Elf64_Shdr>(&file, header.e_shoff, len)?;
        let table = sections.iter().find(|section| section.sh_type == SHT_SYMTAB)?;
        let names = sections.get(table.sh_link as usize)?;
        let names = read::<u8>(&file, names.sh_offset, names.sh_size as usize)?;
        let symbols = read::<Elf64_Sym>(&file, table.sh_offset, table.sh_size as usize)?;
        let base = libc::getauxval(libc::AT_ENTRY).wrapping_sub(header.e_entry);

        let objects = symbols.iter().filter(|symbol| symbol.st_info & 0xf == STT_OBJECT);
        let describe = |symbol: &Elf64_Sym| {
            let name = names.get(symbol.st_name as usize..)?.split(|&byte| byte == 0).next()?;
            Some(Static {
                name: String::from_utf8_lossy(name).into_owned(),
                address: base.wrapping_add(symbol.st_value) as usize,
                len: symbol.st_size as usize,
            })
        };
        objects.map(describe).collect()
    }
}
