//go:build linux

package libibverbs

import (
	"errors"
	"syscall"
	"testing"

	"github.com/ebitengine/purego"

	"github.com/ringlane/ringlane/internal/testing/proctest"
)

// returning makes a C function that returns result.
func returning(result int64) function {
	return function(purego.NewCallback(func() int64 { return result }))
}

// A destroy command fails with EIO both when the device is gone and when its firmware is at fault.
// Only in the first case has the object gone too.
func TestCloseForgivesOnlyARemovedDevice(t *testing.T) {
	system, err := systemLibrary()
	if err != nil {
		proctest.Missing(t, "libibverbs", "libibverbs1")
	}
	for name, c := range map[string]struct{ destroy, query, want syscall.Errno }{
		"removed":        {syscall.EIO, syscall.EIO, 0},
		"firmware fault": {syscall.EIO, 0, syscall.EIO},
		"busy":           {syscall.EBUSY, syscall.EIO, syscall.EBUSY},
	} {
		o := object{
			library: &library{errnoLocation: system.errnoLocation, queryGIDTable: returning(-int64(c.query))},
			destroy: returning(int64(c.destroy)),
		}
		if err := o.Close(); c.want == 0 && err != nil || c.want != 0 && !errors.Is(err, c.want) {
			t.Errorf("%s: Close returned %v", name, err)
		}
	}
}
