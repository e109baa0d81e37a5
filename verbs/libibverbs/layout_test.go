//go:build linux

package libibverbs

import (
	"errors"
	"fmt"
	"os/exec"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/verbs"
)

func cName(goName string) string {
	return strings.ToLower(regexp.MustCompile(`[A-Z]`).ReplaceAllString(goName, "_$0"))
}

func compile(facts ...string) ([]byte, error) {
	var src strings.Builder
	src.WriteString("#include <infiniband/verbs.h>\n")
	for _, f := range facts {
		fmt.Fprintf(&src, "_Static_assert(%s, %[1]q);\n", f)
	}
	cmd := exec.Command("cc", "-fsyntax-only", "-xc", "-")
	cmd.Stdin = strings.NewReader(src.String())
	return cmd.CombinedOutput()
}

func TestLayoutsAgreeWithCCompiler(t *testing.T) {
	if _, err := compile(); err != nil {
		proctest.Missing(t, "a C compiler with <infiniband/verbs.h>", "libibverbs-dev")
	}
	facts := []string{
		fmt.Sprint("IBV_SEND_INLINE == ", ibvSendInline),
		fmt.Sprint("IBV_SRQ_LIMIT == ", ibvSrqLimit),
		fmt.Sprint("IBV_QPF_GRH_REQUIRED == ", ibvQpfGrhRequired),
	}
	for sizeRelation, values := range map[string][]any{
		"==": {
			ibvContextOps{}, ibvAsyncEvent{}, ibvDeviceAttr{}, ibvGidEntry{}, ibvGlobalRoute{}, ibvAhAttr{}, ibvQpCap{},
			ibvQpInitAttr{}, ibvQpAttr{}, ibvSrqAttr{}, ibvSrqInitAttr{}, ibvSendWr{}, ibvRecvWr{}, ibvWc{},
		},
		">=": {ibvContext{}, ibvCompChannel{}, ibvMr{}, ibvCq{}, ibvQp{}, ibvSrq{}},
		"<=": {ibvPortAttr{}},
	} {
		for _, v := range values {
			typ := reflect.TypeOf(v)
			c := "struct " + cName(typ.Name())
			facts = append(facts, fmt.Sprintf("sizeof(%s) %s %d", c, sizeRelation, typ.Size()))
			for f := range typ.Fields() {
				if f.Name != "_" {
					facts = append(facts,
						fmt.Sprintf("offsetof(%s, %s) == %d", c, cName(f.Name), f.Offset),
						fmt.Sprintf("sizeof(((%s *)0)->%s) == %d", c, cName(f.Name), f.Type.Size()))
				}
			}
		}
	}
	if out, err := compile(facts...); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
}

func TestUnusableLibraryNamesTheCure(t *testing.T) {
	for name, cure := range map[string]string{"libibverbs-absent.so.1": "install", "libc.so.6": "rdma-core 32"} {
		if _, err := load(name); !errors.Is(err, verbs.ErrNoProvider) || !strings.Contains(err.Error(), cure) {
			t.Errorf("loading %s: %v", name, err)
		}
	}
}
