//go:build linux

package verbs_test

import (
	"errors"
	"io"
	"math"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/internal/testing/verbstest"
	"github.com/ringlane/ringlane/verbs"
	"github.com/ringlane/ringlane/verbs/conformance"
)

// listing is a kernel whose devices cannot be opened.
type listing struct {
	kernel.Kernel
	devices []kernel.Device
	err     error
}

func (l *listing) Devices() ([]kernel.Device, error)             { return l.devices, nil }
func (l *listing) OpenVerbs(kernel.Device) (kernel.Verbs, error) { return nil, l.err }

func TestOpenErrorsNameCauseAndCure(t *testing.T) {
	rxe := []kernel.Device{{Name: "rxe0", Node: "/dev/infiniband/uverbs7", Driver: abi.RDMA_DRIVER_RXE, ABI: 2}}
	efa := []kernel.Device{{Name: "efa_0", Driver: abi.RDMA_DRIVER_EFA}}
	const optIn = "github.com/ringlane/ringlane/verbs/libibverbs"
	causes := []error{verbs.ErrNoDevice, verbs.ErrPermission, verbs.ErrNoProvider, verbs.ErrLockedMemory, syscall.EMFILE}
	for _, c := range []struct {
		kernel         listing
		name, provider string
		cause          error
		cure           string
	}{
		{listing{}, "", "", verbs.ErrNoDevice, "rdma link add"},
		{listing{devices: rxe}, "rxe1", "", verbs.ErrNoDevice, `["rxe0"]`},
		{listing{devices: rxe, err: syscall.ENOENT}, "", "", verbs.ErrNoDevice, "/dev/infiniband"},
		{listing{devices: rxe, err: syscall.EACCES}, "", "", verbs.ErrPermission, "uverbs7"},
		{listing{devices: rxe, err: syscall.EPERM}, "", "", verbs.ErrPermission, "container"},
		{listing{devices: rxe, err: syscall.EMFILE}, "", "", syscall.EMFILE, "ulimit -n"},
		{listing{devices: efa}, "", "", verbs.ErrNoProvider, optIn},
		{listing{devices: rxe}, "", "libibverbs", verbs.ErrNoProvider, optIn},
		{listing{devices: efa}, "", "mlx5", verbs.ErrNoProvider, `"mlx5"`},
	} {
		t.Setenv("RINGLANE_PROVIDER", c.provider)
		restore := kernel.Use(&c.kernel)
		_, err := verbs.Open(c.name)
		restore()
		for _, cause := range causes {
			if errors.Is(err, cause) != (cause == c.cause) || !strings.Contains(err.Error(), c.cure) {
				t.Fatalf("got %q, want only %q, with %q", err, c.cause, c.cure)
			}
		}
	}
}

func startModel(t *testing.T) (*model.Model, verbs.Device) {
	leaktest.Check(t)
	m := model.Start(t)
	devices, err := verbs.Devices()
	if len(devices) != 1 {
		t.Fatal(devices, err)
	}
	return m, devices[0]
}

func errOf[T any](_ T, err error) error { return err }

func TestSharedContextLivesAsLongAsItsUsers(t *testing.T) {
	_, d := startModel(t)
	first, err1 := verbs.OpenShared(d.GUID, d.Index)
	second, err2 := verbs.OpenShared(d.GUID, verbs.AnyIndex)
	if first == nil || first != second {
		t.Fatal("two contexts for one device:", err1, err2)
	}
	if err := first.Close(); !errors.Is(err, verbs.ErrInvalid) {
		t.Errorf("Close of a shared context: %v", err)
	}
	pd := verbstest.Own(first.AllocPD())(t)
	if err := errors.Join(first.Release(), second.Release(), errOf(first.GIDs())); err != nil {
		t.Fatal("with only a PD left:", err)
	}
	if err := first.Release(); !errors.Is(err, verbs.ErrInvalid) {
		t.Errorf("one Release too many: %v", err)
	}
	if err := errors.Join(pd.Close(), errOf(first.GIDs())); !errors.Is(err, verbs.ErrClosed) {
		t.Errorf("after its last object: %v", err)
	}
	if _, err := verbs.OpenShared(d.GUID+1, d.Index); !errors.Is(err, verbs.ErrNoDevice) {
		t.Errorf("another GUID: %v", err)
	}

	var wg sync.WaitGroup
	for range 4 {
		wg.Go(func() {
			for range 50 {
				c, err := d.OpenShared()
				if err == nil {
					err = errors.Join(errOf(c.QueryPort(1)), c.Release())
				}
				if err != nil {
					t.Error(err)
				}
			}
		})
	}
	wg.Wait()
}

// A card, unlike Soft-RoCE, goes at once and takes its objects with it.
func TestUnpluggedCard(t *testing.T) {
	m, d := startModel(t)
	old, err := d.OpenShared()
	if err != nil {
		t.Fatal(err)
	}
	cq := verbstest.Own(old.CreateCQ(verbs.CQConfig{Entries: 1, Waitable: true}))(t)
	m.Unplug()
	if _, err := cq.Wait(t.Context(), make([]verbs.WC, 1)); !errors.Is(err, verbs.ErrDeviceRemoved) {
		t.Errorf("Wait: %v", err)
	}
	if e, err := old.Subscribe().Next(t.Context()); e.Kind != verbs.EventDeviceFatal {
		t.Errorf("a late subscription got %v, %v", e, err)
	}
	m.Plug()
	fresh, err := verbs.OpenShared(d.GUID, verbs.AnyIndex)
	if err != nil || fresh == old {
		t.Fatal("no new context:", err)
	}
	if err := errors.Join(conformance.SelfTest(t.Context(), fresh), fresh.Release(), old.Release()); err != nil {
		t.Error(err)
	}
}

func TestBadArgumentsAreRefused(t *testing.T) {
	_, d := startModel(t)
	c, other := verbstest.Own(d.Open())(t), verbstest.Own(d.Open())(t)
	pd := verbstest.Own(c.AllocPD())(t)
	cq := verbstest.Own(c.CreateCQ(verbs.CQConfig{Entries: 4}))(t)
	qp := verbstest.Own(pd.CreateQP(verbs.QPConfig{SendCQ: cq}))(t)
	channel := verbstest.Own(other.CreateCompChannel())(t)
	for named, err := range map[string]error{
		"Entries":            errOf(c.CreateCQ(verbs.CQConfig{Entries: 1<<32 + 1})),
		"Vector":             errOf(c.CreateCQ(verbs.CQConfig{Entries: 1, Vector: -1})),
		"Channel belongs":    errOf(c.CreateCQ(verbs.CQConfig{Entries: 1, Channel: channel})),
		"without a Channel":  cq.Arm(),
		"Waitable":           errOf(cq.Wait(t.Context(), make([]verbs.WC, 1))),
		"SendCQ":             errOf(pd.CreateQP(verbs.QPConfig{})),
		"Type":               errOf(pd.CreateQP(verbs.QPConfig{SendCQ: cq, Type: 9})),
		"MaxSendWR":          errOf(pd.CreateQP(verbs.QPConfig{SendCQ: cq, Cap: verbs.QPCap{MaxSendWR: -1}})),
		"MaxInline":          errOf(pd.CreateQP(verbs.QPConfig{SendCQ: cq, Cap: verbs.QPCap{MaxInline: 60000}})),
		"another context":    errOf(verbstest.Own(other.AllocPD())(t).CreateQP(verbs.QPConfig{SendCQ: cq})),
		"MaxWR":              errOf(pd.CreateSRQ(verbs.SRQConfig{})),
		"empty":              errOf(pd.RegisterMR(nil, 0)),
		"need LocalWrite":    errOf(pd.AllocMR(1, verbs.RemoteWrite)),
		"size":               errOf(pd.AllocMR(math.MaxInt, 0)),
		"Global":             errOf(pd.CreateAH(verbs.AHAttr{Port: 1})),
		"no GID at index 99": errOf(pd.CreateAH(verbs.AHAttr{Port: 1, Global: true, SGIDIndex: 99})),
		"RetryCount":         qp.Modify(verbs.QPAttr{RetryCount: 8}, verbs.AttrRetryCount),
		"mask":               qp.Modify(verbs.QPAttr{}, 1<<30),
		"states go":          qp.Modify(verbs.QPAttr{State: verbs.StateRTS}, verbs.AttrState),
		"UD queue pair":      qp.AttachMulticast(verbs.GID{0: 0xff}, 0),
		"come from Devices":  errOf(verbs.Device{Name: d.Name}.Open()),
	} {
		if !errors.Is(err, verbs.ErrInvalid) || !strings.Contains(err.Error(), named) {
			t.Errorf("got %v, want ErrInvalid with %q", err, named)
		}
	}
	if err := c.Close(); !errors.Is(err, verbs.ErrInUse) {
		t.Errorf("closing a context in use: %v", err)
	}
}

func TestSGEStaysInsideItsRegion(t *testing.T) {
	_, d := startModel(t)
	whole := make([]byte, 300)
	mr := verbstest.Own(verbstest.Own(verbstest.Own(d.Open())(t).AllocPD())(t).RegisterMR(whole[100:200], 0))(t)
	edges := []int{math.MinInt, -1, 0, 1, 99, 100, 101, 1 << 32, math.MaxInt}
	for _, offset := range edges {
		for _, length := range edges {
			inside := offset >= 0 && offset <= 100 && length >= 0 && length <= 100-offset
			sge := mr.SGE(offset, length)
			_, err := (&verbs.RecvWR{SGL: []verbs.SGE{sge}}).Check(1)
			if inside != (err == nil) || inside && length > 0 && sge != mr.SGEOf(whole[100+offset:][:length]) {
				t.Errorf("SGE(%d, %d) is %+v, and a post gives %v", offset, length, sge, err)
			}
		}
	}
	if mr.SGEOf(whole[99:101]).Length <= verbs.MaxMessage {
		t.Error("a slice that starts before the region was accepted")
	}
}

// failing is a kernel that refuses one call that creates or queries something.
type failing struct {
	kernel.Kernel
	callsLeft atomic.Int64
}

func (f *failing) fails() bool { return f.callsLeft.Add(-1) == -1 }

func (f *failing) OpenVerbs(d kernel.Device) (kernel.Verbs, error) {
	v, err := f.Kernel.OpenVerbs(d)
	return failingVerbs{v, f}, err
}

type failingVerbs struct {
	kernel.Verbs
	kernel *failing
}

func (v failingVerbs) Command(op uint32, req, resp, driverReq, driverResp []byte) error {
	switch op {
	case abi.IB_USER_VERBS_CMD_DEALLOC_PD, abi.IB_USER_VERBS_CMD_DEREG_MR, abi.IB_USER_VERBS_CMD_DESTROY_CQ,
		abi.IB_USER_VERBS_CMD_DESTROY_QP, abi.IB_USER_VERBS_CMD_DESTROY_SRQ, abi.IB_USER_VERBS_CMD_DESTROY_AH:
	default:
		if v.kernel.fails() {
			return syscall.ENOSPC
		}
	}
	return v.Verbs.Command(op, req, resp, driverReq, driverResp)
}

func (v failingVerbs) Map(offset int64, size, prot int) (kernel.Mapping, error) {
	if v.kernel.fails() {
		return nil, syscall.ENOSPC
	}
	return v.Verbs.Map(offset, size, prot)
}

// failEachCall makes one object of each kind, failing the first call to the
// kernel, then the second, and so on until a run meets no fault.
func failEachCall(t *testing.T) {
	k := &failing{Kernel: kernel.Current()}
	defer kernel.Use(k)()
	for n := int64(0); ; n++ {
		k.callsLeft.Store(n)
		err := makeEverything(t)
		if injected := k.callsLeft.Load() < 0; injected != errors.Is(err, syscall.ENOSPC) || !injected && (err != nil || n < 10) {
			t.Fatalf("failing call %d: %v", n, err)
		} else if !injected {
			return
		}
	}
}

func makeEverything(t *testing.T) (err error) {
	var c *verbs.Context
	var pd *verbs.PD
	var cq *verbs.CQ
	var srq *verbs.SRQ
	for _, step := range []func() (io.Closer, error){
		func() (io.Closer, error) { c, err = verbs.Open(""); return c, err },
		func() (io.Closer, error) { pd, err = c.AllocPD(); return pd, err },
		func() (io.Closer, error) { return pd.AllocMR(1, 0) },
		func() (io.Closer, error) {
			cq, err = c.CreateCQ(verbs.CQConfig{Entries: 1, Waitable: true})
			return cq, err
		},
		func() (io.Closer, error) { srq, err = pd.CreateSRQ(verbs.SRQConfig{MaxWR: 1}); return srq, err },
		func() (io.Closer, error) { return pd.CreateQP(verbs.QPConfig{SendCQ: cq}) },
		func() (io.Closer, error) { return pd.CreateQP(verbs.QPConfig{SendCQ: cq, SRQ: srq}) },
	} {
		object, err := step()
		if err != nil {
			return err
		}
		defer func() {
			if err := object.Close(); err != nil {
				t.Error(err)
			}
		}()
	}
	return nil
}

func TestFailedCallsLeakNothing(t *testing.T) {
	startModel(t)
	failEachCall(t)
}
