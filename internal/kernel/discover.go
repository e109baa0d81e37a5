//go:build linux

package kernel

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/ringlane/ringlane/internal/abi"
)

const nodeDir = "/dev/infiniband"

// host is the running kernel.
type host struct{ sysfs string }

func (h host) Devices() ([]Device, error) {
	class := filepath.Join(h.sysfs, "class/infiniband_verbs")
	entries, err := os.ReadDir(class)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var devices []Device
	for _, e := range entries {
		if !strings.HasPrefix(e.Name(), "uverbs") {
			continue
		}
		d, err := h.describe(filepath.Join(class, e.Name()))
		if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENODEV) {
			continue // being added or removed, or in another network namespace
		} else if err != nil {
			return nil, err
		}
		devices = append(devices, d)
	}
	if len(devices) > 0 && identify(devices) != nil {
		// Sandboxes may deny netlink, the only source of driver ids.
		for i := range devices {
			devices[i].Driver = h.guessDriver(devices[i])
		}
	}
	slices.SortFunc(devices, func(a, b Device) int { return cmp.Compare(a.Name, b.Name) })
	return devices, nil
}

func (h host) describe(dir string) (Device, error) {
	name, err := readLine(filepath.Join(dir, "ibdev"))
	if err != nil {
		return Device{}, err
	}
	d := Device{Name: name, Node: filepath.Join(nodeDir, filepath.Base(dir))}
	version, err1 := readLine(filepath.Join(dir, "abi_version"))
	guid, err2 := h.Attribute(d, "node_guid")
	nodeType, err3 := h.Attribute(d, "node_type") // such as "1: CA"
	if err := errors.Join(err1, err2, err3); err != nil {
		return Device{}, err
	}
	nodeType, _, _ = strings.Cut(nodeType, ":")
	d.ABI, err1 = strconv.Atoi(version)
	d.GUID, err2 = strconv.ParseUint(strings.ReplaceAll(guid, ":", ""), 16, 64)
	d.NodeType, err3 = strconv.Atoi(nodeType)
	return d, errors.Join(err1, err2, err3)
}

// guessDriver recognises the drivers that have a built-in provider from sysfs alone.
func (h host) guessDriver(d Device) uint32 {
	switch desc, _ := h.Attribute(d, "node_desc"); desc {
	case "rxe":
		return abi.RDMA_DRIVER_RXE
	case "Software iWARP stack":
		return abi.RDMA_DRIVER_SIW
	}
	link, _ := os.Readlink(h.path(d, "device/driver"))
	if strings.HasPrefix(filepath.Base(link), "mlx5_core") {
		return abi.RDMA_DRIVER_MLX5
	}
	return abi.RDMA_DRIVER_UNKNOWN
}

func (h host) path(d Device, name string) string {
	return filepath.Join(h.sysfs, "class/infiniband", d.Name, name)
}

func (h host) Attribute(d Device, name string) (string, error) { return readLine(h.path(d, name)) }

func readLine(path string) (string, error) {
	b, err := os.ReadFile(path)
	return strings.TrimSpace(string(b)), err
}
