package abi

import (
	"fmt"
	"os"
	"os/exec"
	"reflect"
	"regexp"
	"strings"
	"testing"
)

// A layout pairs a Go struct with a C type and the C names of its fields.
type layout struct {
	goType  reflect.Type
	cType   string
	cFields []string
}

func layoutOf[T any](cType, cFields string) layout {
	return layout{reflect.TypeFor[T](), cType, strings.Fields(cFields)}
}

// assertions states, in C, the layout that the Go compiler chose.
func (l layout) assertions() []string {
	facts := []string{fmt.Sprintf("sizeof(%s) == %d", l.cType, l.goType.Size())}
	names := l.cFields
	for f := range l.goType.Fields() {
		if f.Name == "_" || len(names) == 0 {
			continue
		}
		facts = append(facts,
			fmt.Sprintf("__builtin_offsetof(%s, %s) == %d", l.cType, names[0], f.Offset),
			fmt.Sprintf("sizeof(((%s *)0)->%s) == %d", l.cType, names[0], f.Type.Size()))
		names = names[1:]
	}
	return facts
}

func compileAssertions(facts []string) ([]byte, error) {
	var src strings.Builder
	src.WriteString(includes)
	for _, f := range facts {
		fmt.Fprintf(&src, "_Static_assert(%s, %[1]q);\n", f)
	}
	cmd := exec.Command("cc", "-fsyntax-only", "-xc", "-")
	cmd.Stdin = strings.NewReader(src.String())
	return cmd.CombinedOutput()
}

// needHeaders skips unless the installed headers are the series that the
// package was generated from; later ones rename reserved fields and grow structs.
func needHeaders(t *testing.T) {
	t.Helper()
	if out, err := compileAssertions(nil); err != nil {
		t.Skipf("needs a C compiler and the kernel headers (apt install gcc linux-libc-dev): %v\n%s", err, out)
	}
	version, _ := os.ReadFile("/usr/include/linux/version.h")
	if !regexp.MustCompile(`VERSION_MAJOR 6\s+#define LINUX_VERSION_PATCHLEVEL 1\s`).Match(version) {
		t.Skip("needs the headers of Linux 6.1 (Debian 12's linux-libc-dev); or run go generate to move to the installed ones")
	}
}

func TestAgreesWithCCompiler(t *testing.T) {
	needHeaders(t)
	var facts []string
	for _, l := range layouts {
		facts = append(facts, l.assertions()...)
	}
	consts, err := os.ReadFile("zconst.go")
	if err != nil {
		t.Fatal(err)
	}
	for _, m := range regexp.MustCompile(`(\w+) += (\S+)`).FindAllSubmatch(consts, -1) {
		facts = append(facts, fmt.Sprintf("%s == %s", m[1], m[2]))
	}
	if out, err := compileAssertions(facts); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	t.Logf("%d structs, %d facts", len(layouts), len(facts))
}

func TestWrongLayoutIsCaught(t *testing.T) {
	needHeaders(t)
	type swapped struct {
		Length uint32
		Addr   uint64
	}
	if _, err := compileAssertions(layoutOf[swapped]("struct ib_uverbs_sge", "length addr").assertions()); err == nil {
		t.Fatal("the C compiler accepted a wrong layout")
	}
}

func TestGeneratedFilesAreCurrent(t *testing.T) {
	needHeaders(t)
	dir := t.TempDir()
	if out, err := exec.Command("go", "run", "./gen", "-o", dir).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	for _, name := range []string{"zconst.go", "ztypes.go", "zlayout_test.go"} {
		if out, err := exec.Command("diff", name, dir+"/"+name).CombinedOutput(); err != nil {
			t.Errorf("%s is stale; run go generate:\n%s", name, out)
		}
	}
}
