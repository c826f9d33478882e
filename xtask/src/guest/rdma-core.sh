# Runs in a conda environment, and arranges its rdma-core in the folder $0 as Debian does in /usr.
libraries=$0/lib/x86_64-linux-gnu
mkdir -p "$0"/{bin,etc,include} "$libraries/rsocket"
cp -r include/{infiniband,rdma} "$0/include"
# Not cmtime, whose options have changed.
cp bin/{ibv_*,mckey,rcopy,rdma_*,riostream,rping,rstream,ucmatose,udaddy} "$0/bin"
cp lib/lib{ibverbs,rdmacm,efa,mlx5}.so.1 lib/libnl{,-route}-3.so.200 "$libraries"
cp lib/rsocket/librspreload.so "$libraries/rsocket"

# Their search path would win over the LD_LIBRARY_PATH that selects our library.
patchelf --remove-rpath "$0"/bin/* "$libraries"/{,rsocket/}*.so*

# libibverbs looks for its providers in the environment, which tests can neither hide nor read as another user.
perl -0777 -pi -e 's{\Q$ENV{PWD}\E([^\0]*)}{pack "a" . length($&), "/usr$1"}ge' "$libraries/libibverbs.so.1"
cp -rL lib/libibverbs "$0/lib"
ln -s /etc/libibverbs.d "$0/etc"
