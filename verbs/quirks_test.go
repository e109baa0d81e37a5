//go:build linux

package verbs_test

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/internal/testing/verbstest"
	"github.com/ringlane/ringlane/mmap"
	"github.com/ringlane/ringlane/verbs"
)

func openMachine(t *testing.T, machine model.Machine) (*model.Model, *verbs.Context) {
	leaktest.Check(t)
	m := model.StartWith(t, machine)
	return m, verbstest.Own(verbs.Open(""))(t)
}

func TestOtherNamespacesGIDsAreAvoided(t *testing.T) {
	_, c := openMachine(t, model.Machine{Cards: []model.Card{{ForeignGID: true}}})
	all, err1 := c.GIDs()
	local, err2 := c.LocalGIDs()
	if len(local) != len(all)-2 || slices.ContainsFunc(local, func(e verbs.GIDEntry) bool { return !e.GID.Addr().IsLoopback() }) {
		t.Errorf("local GIDs %v of %v: %v, %v", local, all, err1, err2)
	}

	header := make([]byte, verbs.GRHSize)
	header[20] = 0x45
	copy(header[32:], []byte{127, 0, 0, 2, 239, 1, 1, 1})
	path, err := c.ReplyPath(&verbs.WC{Op: verbs.WCRecv, Flags: verbs.WCHasGRH}, header, 1)
	if err != nil {
		t.Fatal(err)
	}
	if source, err := c.QueryGID(1, int(path.SGIDIndex)); source.GID.Addr() != netip.MustParseAddr("127.0.0.1") {
		t.Errorf("the reply to a multicast comes from %v: %v", source, err)
	}
}

// noIndexes is a kernel whose netlink is denied.
type noIndexes struct{ kernel.Kernel }

func (k *noIndexes) Devices() ([]kernel.Device, error) {
	devices, err := k.Kernel.Devices()
	for i := range devices {
		devices[i].Index = 0
	}
	return devices, err
}

func TestEqualGUIDsAreNeverGuessedAt(t *testing.T) {
	m := model.StartWith(t, model.Machine{Cards: []model.Card{{ZeroGUID: true}, {ZeroGUID: true, NUMANode: 1, Vectors: 8}}})
	devices, _ := verbs.Devices()
	c, err := verbs.OpenShared(0, devices[1].Index)
	if err != nil || c.Device().Name != "mlx5_1" || c.Device().NUMANode() != 1 || c.Attr().CompVectors != 8 {
		t.Fatalf("by index: %+v, %v", c, err)
	}
	refused := func(what string, index int, words string) {
		t.Helper()
		if _, err := verbs.OpenShared(0, index); !errors.Is(err, verbs.ErrNoDevice) || !strings.Contains(err.Error(), words) {
			t.Errorf("%s: %v", what, err)
		}
	}
	refused("no index", verbs.AnyIndex, "both have GUID")
	restore := kernel.Use(&noIndexes{kernel.Current()})
	refused("no netlink", devices[1].Index, "both have GUID")
	restore()
	m.Card(0).Unplug()
	refused("a card that has gone", devices[0].Index, "with GUID")
	if err := c.Release(); err != nil {
		t.Error(err)
	}
}

func TestBlueFlameOnLargePages(t *testing.T) {
	t.Setenv("RINGLANE_MLX5_BLUEFLAME", "1")
	m, c := openMachine(t, model.Machine{PageSize: 64 << 10})
	pd, cq := verbstest.Own(c.AllocPD())(t), verbstest.Own(c.CreateCQ(verbs.CQConfig{Entries: 8}))(t)
	for range 5 { // more than one UAR has registers for
		verbstest.Own(pd.CreateQP(verbs.QPConfig{SendCQ: cq}))(t)
	}
	if n := len(m.QPs()); n != 5 {
		t.Errorf("%d queue pairs", n)
	}
}

// faulty fails one command of its kernel.
type faulty struct {
	kernel.Kernel
	op    atomic.Uint32
	errno syscall.Errno
}

type faultyFile struct {
	kernel.Verbs
	*faulty
}

func (k *faulty) OpenVerbs(d kernel.Device) (kernel.Verbs, error) {
	f, err := k.Kernel.OpenVerbs(d)
	return faultyFile{f, k}, err
}

func (f faultyFile) Command(op uint32, req, resp, driverReq, driverResp []byte) error {
	if op != 0 && op == f.op.Load() {
		return f.errno
	}
	return f.Verbs.Command(op, req, resp, driverReq, driverResp)
}

func openFaulty(t *testing.T, errno syscall.Errno) (*faulty, *verbs.Context) {
	model.Start(t)
	k := &faulty{Kernel: kernel.Current(), errno: errno}
	t.Cleanup(kernel.Use(k))
	return k, verbstest.Own(verbs.Open(""))(t)
}

func TestFirmwareFaultLeavesMemoryMapped(t *testing.T) {
	k, c := openFaulty(t, syscall.EIO)
	cq := verbstest.Own(c.CreateCQ(verbs.CQConfig{Entries: 8}))(t)
	mr := verbstest.Own(verbstest.Own(c.AllocPD())(t).AllocMR(64, verbs.RemoteRead))(t)
	before := mmap.Areas()
	for op, closeIt := range map[uint32]func() error{abi.IB_USER_VERBS_CMD_DESTROY_CQ: cq.Close, abi.IB_USER_VERBS_CMD_DEREG_MR: mr.Close} {
		k.op.Store(op)
		if err := closeIt(); !errors.Is(err, syscall.EIO) || errors.Is(err, verbs.ErrDeviceRemoved) || mmap.Areas() != before {
			t.Errorf("command %d: %v, and %d of %d mappings are left", op, err, mmap.Areas(), before)
		}
	}
	k.op.Store(0)
}

func TestNoMoreQueuesIsNamed(t *testing.T) {
	k, c := openFaulty(t, syscall.ENOMEM)
	k.op.Store(abi.IB_USER_VERBS_CMD_CREATE_CQ)
	if _, err := c.CreateCQ(verbs.CQConfig{Entries: 8}); !errors.Is(err, verbs.ErrLockedMemory) || !strings.Contains(err.Error(), "no more queues") {
		t.Error(err)
	}
}
