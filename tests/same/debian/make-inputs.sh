# make-inputs.sh KEY_FILE: fills the current folder with the files that commands.txt uses. Their contents
# follow from the key, so that training and the test see different ones.
set -eu
export LC_ALL=C.UTF-8 TZ=UTC
umask 022

cp "$1" key
head -c 20000 /dev/zero | openssl enc -aes-256-ctr -K "$(xxd -p -c 32 key)" -iv "$(printf %032d 0)" >bytes
od -An -v -tu2 -w2 -N 2000 bytes | tr -d ' ' >numbers
awk 'BEGIN { split("amber birch cedar delta ember fjord grove heath inlet juniper knoll lagoon", words) }
     { printf "%s%s", words[$1 % 12 + 1], NR % 5 ? " " : "\t" $1 "\n" }' numbers >text
sed '3d; 20s/^/new /; 90,95s/e/E/' text >edited
sort text >sorted
sort edited >sorted-edited
diff -u --label text --label text text edited >changes.diff || [ $? = 1 ]
awk '$1 < $2 { print $1, $2 }' text >pairs
jq -Rn '[inputs | split("\t") | {words: (.[0] | split(" ")), number: (.[1] | tonumber)}]' text >data.json
seed=$(head -n 1 numbers)

mkdir -p tree/inner/deep tree/empty
cp text numbers tree
cp text bytes tree/inner
cp edited tree/inner/deep
ln -s inner/deep/edited tree/link

cat >code.c <<END
struct point { int x, y; };
struct point origin = {$seed, 2};
const char greeting[] = "greetings from number $seed";
int weigh(int kind) {
    switch (kind) {
    case 0: return origin.x;
    case 1: return origin.y * 3;
    case 2: return greeting[kind];
    case 3: return kind * $seed;
    case 4: return weigh(kind - 1) + 1;
    default: return 0;
    }
}
int main(int count, char **words) {
    int sum = 0;
    for (int i = 0; i < count * 9; i++) sum += weigh(i % 6) + words[0][0];
    return sum == 1;
}
END
gcc -O1 -S code.c
gcc -O1 -g -c code.c
gcc -o program code.o
ar rcD archive.a code.o
clang -O1 -S -emit-llvm code.c
llvm-as-14 code.ll
printf '_ZNSt6vectorIiSaIiEE9push_backERKi\n_ZN5outer5innerILi%sEEEvPFidE\n' "$seed" >symbols
printf 'all: second\nfirst:\n\techo %s >$@\nsecond: first\n\tcat $< $< >$@\n' "$seed" >Makefile
printf 'rule copy\n  command = cp $in $out\nbuild copied-%s: copy text\n' "$seed" >build.ninja
printf 'Name: sample\nDescription: sample\nVersion: %s\nLibs: -lsample\n' "$seed" >sample.pc
printf 'scale = 200\nsqrt(%s)\n4 * a(1)\n' "$seed" >sums.bc
printf 'puts [expr {%s ** 40}]\nputs [lsort -unique [read [open text]]]\n' "$seed" >sum.tcl
printf 'g/amber/s//%s/g\n1,9m$\nw\n' "$seed" >edits.ed
printf 'number %s in $TZ\n' "$seed" >template

cat >messages.po <<END
msgid ""
msgstr "Content-Type: text/plain; charset=UTF-8\nLanguage: de\n"

msgid "number $seed"
msgstr "Zahl $seed"

msgid "size"
msgstr "Größe"
END
msgfmt -o messages.mo messages.po
cat >page.1 <<END
.TH PAGE 1 2023-11-14
.SH NAME
page \- number $seed
.TS
l n.
seed	$seed
.TE
.EQ
x sup 2 over $seed
.EN
.PS
box "$seed"; arrow; circle
.PE
END
head -n 40 text >>page.1
groff -Z -man -Tascii page.1 >page.out 2>/dev/null
printf 'Rule Test 2000 max - Mar lastSun 1:00 1:00 S\nRule Test 2000 max - Oct lastSun 1:00 0 -\nZone Test %s Test T%%sT\n' \
    $((seed % 12)) >zones

{ printf 'P6\n80 80\n255\n' && head -c 19200 bytes; } >image.ppm
cjpeg image.ppm | wrjpgcom -comment "number $seed" >image.jpg
gzip -nk text
bzip2 -k text
zip -qrX archive.zip text tree
mkdir -p package/DEBIAN
printf 'Package: sample\nVersion: %s\nArchitecture: all\nMaintainer: Nobody\nDescription: sample\n' "$seed" \
    >package/DEBIAN/control
cp text package
dpkg-deb --root-owner-group --build package package.deb >/dev/null
mke2fs -q -t ext4 -O ^has_journal -d tree disk.img 1M >/dev/null
openssl genpkey -algorithm RSA -out rsa.pem 2>/dev/null
minisign -G -W -p minisign.pub -s minisign.key >/dev/null
find . -exec touch -h -d @1700000000 {} +
