//go:build linux

package kernel

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/ringlane/ringlane/internal/abi"
)

// Netlink knows none of these devices, as if a sandbox had denied it.
func TestDevicesFromSysfsAlone(t *testing.T) {
	h := host{sysfs: t.TempDir()}
	if devices, err := h.Devices(); devices != nil || err != nil {
		t.Fatalf("without RDMA: %v, %v", devices, err)
	}
	for name, text := range map[string]string{
		"infiniband_verbs/abi_version":         "6",
		"infiniband_verbs/uverbs0/ibdev":       "test-soft",
		"infiniband_verbs/uverbs0/abi_version": "2",
		"infiniband/test-soft/node_guid":       "5054:00ff:fe12:3456",
		"infiniband/test-soft/node_type":       "1: CA",
		"infiniband/test-soft/node_desc":       "rxe",
		"infiniband_verbs/uverbs1/ibdev":       "test-card",
		"infiniband_verbs/uverbs1/abi_version": "1",
		"infiniband/test-card/node_guid":       "0000:0000:0000:0000",
		"infiniband/test-card/node_type":       "1: CA",
		"infiniband/test-card/device/vendor":   "0x15b3",
		"infiniband_verbs/uverbs2/ibdev":       "test-going",
	} {
		path := filepath.Join(h.sysfs, "class", name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(text+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if err := os.Symlink("../../bus/pci/drivers/mlx5_core", h.path(Device{Name: "test-card"}, "device/driver")); err != nil {
		t.Fatal(err)
	}
	want := []Device{
		{Name: "test-card", Node: "/dev/infiniband/uverbs1", Driver: abi.RDMA_DRIVER_MLX5, ABI: 1, NodeType: 1},
		{Name: "test-soft", Node: "/dev/infiniband/uverbs0", GUID: 0x505400fffe123456, Driver: abi.RDMA_DRIVER_RXE, ABI: 2, NodeType: 1},
	}
	if got, err := h.Devices(); !slices.Equal(got, want) {
		t.Errorf("got %+v, %v\nwant %+v", got, err, want)
	}
}

func FuzzNetlinkAttrs(f *testing.F) {
	f.Add([]byte("rxe0\x00"))
	f.Add([]byte{3, 0, 1, 0})
	f.Add([]byte{5, 0, 1, 0, 9})
	f.Fuzz(func(t *testing.T, b []byte) {
		if value := findAttr(b, 1); len(value) > max(len(b)-4, 0) {
			t.Errorf("a value of %d bytes came from %d", len(value), len(b))
		}
		b = b[:min(len(b), 1000)]
		msg := appendAttr(appendAttr(nil, 1, b), 2, b)
		if !bytes.Equal(findAttr(msg, 2), b) {
			t.Errorf("%x did not come back from %x", b, msg)
		}
	})
}
