//go:build linux

package leaktest_test

import (
	"io"
	"os"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/mmap"
)

func TestEachKindOfLeakIsSeen(t *testing.T) {
	for want, leak := range map[string]func() (io.Closer, error){
		"TestEachKindOfLeakIsSeen": func() (io.Closer, error) {
			r, w := io.Pipe()
			go func() { _, _ = r.Read(nil) }()
			return w, nil
		},
		os.DevNull: func() (io.Closer, error) { return os.Open(os.DevNull) },
		"/memfd:leak": func() (io.Closer, error) {
			f, err := mmap.NewFile("leak", os.Getpagesize())
			if err != nil {
				return nil, err
			}
			defer f.Close()
			return f.Map()
		},
		"private mapping": func() (io.Closer, error) { return mmap.Anonymous(1) },
	} {
		before, err := leaktest.Take()
		if err != nil {
			t.Fatal(err)
		}
		leaked, err := leak()
		if err != nil {
			t.Fatal(err)
		}
		if err := before.Settle(0); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want a leak of %s", err, want)
		}
		if err := before.Settle(leaktest.Patience, want); err != nil {
			t.Errorf("with %s ignored: %v", want, err)
		}
		leaked.Close()
		if err := before.Settle(leaktest.Patience); err != nil {
			t.Errorf("after releasing %s: %v", want, err)
		}
	}
}
