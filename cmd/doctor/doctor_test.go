//go:build linux

package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"net"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"
	"time"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/transport"
	"github.com/ringlane/ringlane/verbs/conformance"
)

func TestMain(m *testing.M) { proctest.Main(m) }

type files map[string]string

func limitsFile(locked, open string) string {
	return "Limit                     Soft Limit           Hard Limit           Units\n" +
		"Max open files            " + open + "              524288               files\n" +
		"Max locked memory         " + locked + "            unlimited            bytes\n"
}

// fakeHost is a host with nothing wrong, until changes are applied. An empty file is left out.
func fakeHost(changes files) host {
	all := files{
		"proc/sys/kernel/osrelease": "6.12.0\n",
		"proc/sys/vm/max_map_count": "65530\n",
		"proc/self/limits":          limitsFile("unlimited", "524287"),
		"proc/self/status":          "Name:\tdoctor\nCapEff:\t0000000000000000\n",
		"proc/self/uid_map":         "         0          0 4294967295\n",
		"proc/self/mountinfo":       "30 24 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n",
		"proc/stat":                 "cpu  1 2\ncpu0 1 1\ncpu1 0 1\nintr 5\n",
		"proc/loadavg":              "0.52 0.40 0.31 1/200 999\n",
		"proc/self/cgroup":          "0::/pod\n",
		"proc/net/route":            "Iface\tDestination\tGateway\ndocker0\t000011AC\t00000000\nens5\t00000000\t0100000A\n",
	}
	maps.Copy(all, changes)
	root := fstest.MapFS{}
	for name, text := range all {
		if text != "" {
			root[name] = &fstest.MapFile{Data: []byte(text)}
		}
	}
	return host{root, 4}
}

// A faultyKernel is the model with something wrong.
type faultyKernel struct {
	kernel.Kernel
	noDevices       bool
	driver          uint32
	verbsErr, cmErr error
	port            func(*abi.QueryPortResp)
	noGIDs          bool
}

func (k *faultyKernel) Devices() ([]kernel.Device, error) {
	if k.noDevices {
		return nil, nil
	}
	devices, err := k.Kernel.Devices()
	if k.driver != 0 {
		devices[0].Driver = k.driver
	}
	return devices, err
}

func (k *faultyKernel) OpenCM(pinned bool) (kernel.CM, error) {
	if k.cmErr != nil {
		return nil, k.cmErr
	}
	return k.Kernel.OpenCM(pinned)
}

func (k *faultyKernel) OpenVerbs(d kernel.Device) (kernel.Verbs, error) {
	if k.verbsErr != nil {
		return nil, k.verbsErr
	}
	v, err := k.Kernel.OpenVerbs(d)
	return faultyVerbs{v, k}, err
}

type faultyVerbs struct {
	kernel.Verbs
	faults *faultyKernel
}

func (v faultyVerbs) Command(op uint32, req, resp, driverReq, driverResp []byte) error {
	err := v.Verbs.Command(op, req, resp, driverReq, driverResp)
	if op == abi.IB_USER_VERBS_CMD_QUERY_PORT && v.faults.port != nil {
		port := abi.Decode[abi.QueryPortResp](resp)
		v.faults.port(&port)
		copy(resp, abi.Bytes(&port))
	}
	return err
}

func (v faultyVerbs) GIDs() ([]abi.GIDEntry, error) {
	if v.faults.noGIDs {
		return nil, nil
	}
	return v.Verbs.GIDs()
}

// withDevice runs the test on the model, as k alters it.
func withDevice(t *testing.T, k faultyKernel) *model.Model {
	m := model.Start(t)
	k.Kernel = kernel.Current()
	t.Cleanup(kernel.Use(&k))
	return m
}

func withoutDevices(t *testing.T) {
	t.Cleanup(kernel.Use(&faultyKernel{noDevices: true, cmErr: syscall.ENOENT}))
}

// doctor runs the command for its JSON report.
func doctor(t *testing.T, h host, args ...string) *report {
	t.Helper()
	var stdout, stderr bytes.Buffer
	status := run(t.Context(), h, append(args, "-json", "-timeout", "1m"), &stdout, &stderr)
	if stderr.Len() > 0 {
		t.Fatal(&stderr)
	}
	return decode(t, stdout.String(), status)
}

// decode also checks what holds for every report.
func decode(t *testing.T, output string, status int) *report {
	t.Helper()
	r := new(report)
	if err := json.Unmarshal([]byte(output), r); err != nil {
		t.Fatalf("%v in %s", err, output)
	}
	if want := min(r.count(failure), 1); status != want {
		t.Errorf("exit status %d with %d failures", status, r.count(failure))
	}
	for _, f := range r.Findings {
		if (f.Level == ok) != (len(f.Fix) == 0) {
			t.Errorf("a fix belongs with every problem and nothing else: %+v", f)
		}
		if f.Level != ok {
			checkSyntax(t, f.Fix)
		}
	}
	return r
}

func checkSyntax(t *testing.T, script []string) {
	t.Helper()
	if out, err := exec.Command("sh", "-nc", strings.Join(script, "\n")).CombinedOutput(); err != nil {
		t.Errorf("%q is not shell: %v: %s", script, err, out)
	}
}

func (r *report) String() string {
	var text strings.Builder
	_ = r.writeText(&text) // a Builder does not fail
	return text.String()
}

// expect fails unless a finding of that level and check has every one of the texts.
func (r *report) expect(t *testing.T, l level, check string, texts ...string) {
	t.Helper()
	if !slices.ContainsFunc(r.Findings, func(f finding) bool {
		all := f.Subject + ": " + f.Message + "\n" + strings.Join(f.Fix, "\n")
		return f.Level == l && f.Check == check && !slices.ContainsFunc(texts, func(s string) bool { return !strings.Contains(all, s) })
	}) {
		t.Errorf("no %s of %s with %q in:\n%v", l, check, texts, r)
	}
}

func (r *report) expectHealth(t *testing.T) {
	t.Helper()
	if r.count(failure)+r.count(warning) > 0 {
		t.Errorf("problems on a healthy host:\n%v", r)
	}
}

func TestHostWithoutRDMA(t *testing.T) {
	leaktest.Check(t)
	withoutDevices(t)
	r := doctor(t, fakeHost(nil))
	r.expectHealth(t)
	r.expect(t, note, "devices", "modprobe rdma_rxe", "rdma link add rxe0 type rxe netdev ens5")
	r.expect(t, ok, "loopback", "tcp: ")
	r.expect(t, ok, "loopback", "shm: ")
	doctor(t, fakeHost(nil), "-conformance").expect(t, failure, "devices", "rdma link add")
}

func TestHealthyDevice(t *testing.T) {
	leaktest.Check(t)
	model.Start(t)
	r := doctor(t, fakeHost(nil), "-conformance", "-device", model.DeviceName)
	r.expectHealth(t)
	r.expect(t, ok, "self-test", "mlx5_0")
	r.expect(t, ok, "loopback", "rdma on mlx5_0/1", "127.0.0.1")
	for _, c := range conformance.Checks() {
		r.expect(t, ok, "conformance", "mlx5_0 "+c.Name+": passed")
	}
	for _, want := range []string{
		"mlx5_0  /dev/infiniband/uverbs0  GUID 0200:00ff:fe00:0001", "provider mlx5, firmware 16.35.0000",
		"initiator depth 16", "port 1 active Ethernet MTU 4096 of 4096", "GID 5 RoCE v2 127.0.0.1 lo", "0 failures, 0 warnings",
	} {
		squeeze := func(s string) string { return strings.Join(strings.Fields(s), " ") }
		if !strings.Contains(squeeze(r.String()), squeeze(want)) {
			t.Errorf("no %q in:\n%v", want, r)
		}
	}
	r.expect(t, note, "class", "RINGLANE_TRAFFIC_CLASS=")
	doctor(t, fakeHost(files{"sys/kernel/config/rdma_cm/mlx5_0/ports/1/default_roce_tos": "106\n"})).expect(t, ok, "class", "is 106")
	doctor(t, fakeHost(nil), "-device", "mlx5_9").expect(t, failure, "devices", "doctor -device mlx5_0")
}

func TestHostProblems(t *testing.T) {
	const capable = "CapEff:\t0000000000004000\n"
	model.Start(t)
	for _, c := range []struct {
		name  string
		files files
		level level
		check string
		texts []string
	}{
		{"usual locked memory", files{"proc/self/limits": limitsFile("8388608", "524287")}, note, "locked-memory", []string{"8 MiB", "--memlock=unlimited"}},
		{"little locked memory", files{"proc/self/limits": limitsFile("65536", "524287")}, warning, "locked-memory", []string{"64 KiB", "LimitMEMLOCK"}},
		{"capability", files{"proc/self/limits": limitsFile("65536", "524287"), "proc/self/status": capable}, ok, "locked-memory", []string{"CAP_IPC_LOCK"}},
		{"capability in a user namespace", files{"proc/self/limits": limitsFile("65536", "524287"), "proc/self/status": capable, "proc/self/uid_map": "0 1000 1"}, warning, "locked-memory", nil},
		{"no limits file", files{"proc/self/limits": ""}, warning, "locked-memory", []string{"unknown"}},
		{"few descriptors", files{"proc/self/limits": limitsFile("unlimited", "1024")}, warning, "descriptors", []string{"1024", "--nofile"}},
		{"few mappings", files{"proc/sys/vm/max_map_count": "16000"}, warning, "mappings", []string{"3000 fast", "sysctl -w vm.max_map_count"}},
		{"garbled mappings", files{"proc/sys/vm/max_map_count": "many"}, warning, "mappings", []string{"unknown"}},
		{"small quota", files{"sys/fs/cgroup/pod/cpu.max": "50000 100000"}, warning, "cpu", []string{"0.5", "--cpus 2"}},
		{"ample quota", files{"sys/fs/cgroup/pod/cpu.max": "400000 100000"}, ok, "cpu", []string{"quota of 4"}},
		{"busy", files{"proc/loadavg": "13.10 9.00 4.00 12/300 999"}, warning, "load", []string{"busy", "13.1 on 2 cores"}},
		{"busy no longer", files{"proc/loadavg": "13.10 9.00 4.00 1/300 999"}, note, "load", []string{"has been busy"}},
		{"no uverbs", files{"sys/class/infiniband/mlx4_0/node_guid": "1"}, failure, "modules", []string{"mlx4_0", "modprobe ib_uverbs"}},
		{"no RDMA driver", files{"sys/bus/pci/drivers/ice/0000:3b:00.0/vendor": "1"}, warning, "modules", []string{"0000:3b:00.0", "modprobe irdma"}},
		{"driver not installed", files{"sys/bus/pci/drivers/mlx5_core/0000:3b:00.0/vendor": "1", "lib/modules/6.12.0/modules.dep": "kernel/fs/xfs.ko:"}, warning, "modules", []string{"linux-modules-extra", "modprobe mlx5_ib"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			e := &exam{host: fakeHost(c.files), report: new(report)}
			e.checkModules([]string{model.DeviceName})
			e.checkLockedMemory()
			e.checkMappings()
			e.checkDescriptors()
			e.checkProcessors()
			e.checkLoad()
			e.expect(t, c.level, c.check, c.texts...)
			for _, f := range e.Findings {
				checkSyntax(t, f.Fix)
			}
		})
	}
}

func TestDeviceProblems(t *testing.T) {
	const down, initializing, infiniBand = 1, 2, 1
	card := files{"sys/class/infiniband/mlx5_0/device/net/card0/dev_port": "0", "sys/class/infiniband/mlx5_0/device/net/a-port-2/dev_port": "1"}
	for _, c := range []struct {
		name   string
		kernel faultyKernel
		files  files
		level  level
		check  string
		fix    string
	}{
		{"no permission", faultyKernel{verbsErr: syscall.EACCES}, nil, failure, "access", "chmod 0666 /dev/infiniband/uverbs0"},
		{"no node", faultyKernel{verbsErr: syscall.ENOENT}, nil, failure, "access", "--device /dev/infiniband"},
		{"unknown card", faultyKernel{driver: abi.RDMA_DRIVER_BNXT_RE}, nil, warning, "access", "verbs/libibverbs"},
		{"no rdma_ucm", faultyKernel{cmErr: syscall.ENOENT}, nil, failure, "modules", "modprobe rdma_ucm"},
		{"no rdma_cm node", faultyKernel{cmErr: syscall.ENOENT}, files{"sys/class/misc/rdma_cm/dev": "10:1"}, failure, "access", "--device /dev/infiniband"},
		{"rdma_cm denied", faultyKernel{cmErr: syscall.EACCES}, nil, failure, "access", "chmod 0666 /dev/infiniband/rdma_cm"},
		{"port down", faultyKernel{port: func(p *abi.QueryPortResp) { p.State = down }}, card, warning, "port", "ip link set card0 up"},
		{"no subnet manager", faultyKernel{port: func(p *abi.QueryPortResp) { p.State, p.LinkLayer = initializing, infiniBand }}, nil, warning, "port", "opensm"},
		{"no address", faultyKernel{noGIDs: true}, card, warning, "port", "ip address add ADDRESS/PREFIX dev card0"},
		{"small MTU", faultyKernel{port: func(p *abi.QueryPortResp) { p.ActiveMTU = 3 }}, card, note, "mtu", "ip link set card0 mtu 4200"},
	} {
		t.Run(c.name, func(t *testing.T) {
			withDevice(t, c.kernel)
			doctor(t, fakeHost(c.files)).expect(t, c.level, c.check, c.fix)
		})
	}
}

func TestFailedSelfTest(t *testing.T) {
	m := model.Start(t)
	m.SetLockedLimit(4096)
	r := doctor(t, fakeHost(nil), "-conformance")
	r.expect(t, failure, "self-test", "--memlock=unlimited")
	r.expect(t, failure, "conformance", "mlx5_0 send: ", "--memlock=unlimited")

	m.SetLockedLimit(0)
	m.Cut()
	e := &exam{host: fakeHost(nil), options: options{timeout: 100 * time.Millisecond}, report: new(report)}
	if usable := e.checkDevices(t.Context()); len(usable) > 0 {
		t.Errorf("a device that loses every packet is usable at %v", usable)
	}
	e.expect(t, failure, "self-test", "dmesg")
}

func TestEnvironment(t *testing.T) {
	withoutDevices(t)
	t.Setenv("RINGLANE_LINKS", "tcp")
	doctor(t, fakeHost(nil)).expect(t, note, "loopback", "shm: ", "unset RINGLANE_LINKS")
	t.Setenv("RINGLANE_LINK", "it's")
	doctor(t, fakeHost(nil)).expect(t, warning, "variables", "did you mean RINGLANE_LINKS", "unset RINGLANE_LINK")
	t.Setenv("RINGLANE_WAIT", "fast")
	doctor(t, fakeHost(nil)).expect(t, failure, "loopback", "unset RINGLANE_WAIT")
}

func listen(t *testing.T, with func(network, address string) (net.Listener, error)) net.Listener {
	t.Helper()
	l, err := with("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { l.Close() })
	return l
}

// hangUp closes each connection at once, which spares doctor its wait for a banner.
func hangUp(l net.Listener) {
	for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
		conn.Close()
	}
}

func (r *report) expectDial(t *testing.T, link string, reasons ...transport.Reason) {
	t.Helper()
	if r.Dial == nil || r.Dial.Link != link || !slices.EqualFunc(r.Dial.Fallbacks, reasons, func(f fallback, want transport.Reason) bool {
		return f.Reason == string(want)
	}) {
		t.Errorf("got %+v, want link %q after %v:\n%v", r.Dial, link, reasons, r)
	}
}

func TestDial(t *testing.T) {
	t.Setenv("RINGLANE_HANDSHAKE_TIMEOUT", "20s")
	model.Start(t)
	ours, plain := listen(t, transport.Listen), listen(t, net.Listen)
	doctor(t, fakeHost(nil), ours.Addr().String()).expectDial(t, "shm")
	conn, err := ours.Accept()
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	if sent, err := io.ReadAll(conn); len(sent) > 0 || err != nil {
		t.Errorf("the server read %q and %v", sent, err)
	}

	go hangUp(plain)
	r := doctor(t, fakeHost(nil), plain.Addr().String())
	r.expectDial(t, "tcp", transport.ReasonPeer, transport.ReasonPeer)
	r.expect(t, warning, "dial", "not shm: stopped at the greeting step", "transport.Listen", "doctor -serve")

	t.Setenv("RINGLANE_LINKS", "rdma,tcp")
	doctor(t, fakeHost(nil), ours.Addr().String()).expectDial(t, "rdma", transport.ReasonDisabled)
}

func TestDialSocketPath(t *testing.T) {
	withoutDevices(t)
	t.Chdir(t.TempDir())
	l, err := transport.Listen("shm", "./a.sock")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			defer conn.Close()
		}
	}()
	for _, path := range []string{"./a.sock", "a.sock", "unix://./a.sock"} {
		doctor(t, fakeHost(nil), path).expectDial(t, "shm")
	}
	doctor(t, fakeHost(nil), "./b.sock").expect(t, failure, "dial", "b.sock")
}

func TestOtherNamespacesAddressIsNotUsed(t *testing.T) {
	model.StartWith(t, model.Machine{Cards: []model.Card{{ForeignGID: true, ZeroGUID: true, MaxInline: 96}}})
	r := doctor(t, fakeHost(nil))
	r.expect(t, ok, "self-test", "96 inline bytes")
	if foreign := r.Devices[0].Ports[0].GIDs[2]; foreign.Address.IsLoopback() || foreign.Interface != "" {
		t.Errorf("another namespace's GID is shown as %+v", foreign)
	}
}

func TestDialFailures(t *testing.T) {
	withoutDevices(t)
	// A connected socket holds a port at which nothing listens.
	holder, err := net.Dial("tcp", listen(t, net.Listen).Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer holder.Close()
	r := doctor(t, fakeHost(nil), holder.LocalAddr().String())
	r.expectDial(t, "")
	r.expect(t, failure, "dial", "refused", "ss -ltn")
	doctor(t, fakeHost(nil), "127.0.0.1:70000").expect(t, failure, "dial", "invalid port")
}

func TestEveryReasonHasAFix(t *testing.T) {
	e := &exam{host: fakeHost(nil), report: new(report)}
	for _, link := range []transport.Link{transport.LinkSHM, transport.LinkRDMA} {
		for _, reason := range []transport.Reason{
			transport.ReasonDisabled, transport.ReasonUnsupported, transport.ReasonRoute, transport.ReasonNoDevice,
			transport.ReasonPermission, transport.ReasonLockedMemory, transport.ReasonLimit, transport.ReasonPeer,
			transport.ReasonVersion, transport.ReasonUntrusted, transport.ReasonTimeout, transport.ReasonSelfTest, "of a later release",
		} {
			fix := e.fixFor(&transport.LinkError{Link: link, Reason: reason})
			if checkSyntax(t, fix); len(fix) == 0 {
				t.Errorf("no fix for %v on %v", reason, link)
			}
		}
	}
}

func TestUsage(t *testing.T) {
	for _, c := range []struct {
		args   []string
		status int
		text   string
	}{
		{[]string{"-h"}, 0, "-conformance"},
		{[]string{"-verbose"}, 2, "-verbose"},
		{[]string{"server"}, 2, "HOST:PORT"},
		{[]string{"server:"}, 2, "HOST:PORT"},
		{[]string{"::1:80"}, 2, "[fd00::2]:7000"},
		{[]string{"a:1", "b:2"}, 2, "at most one"},
		{[]string{"-timeout", "0s"}, 2, "-timeout"},
		{[]string{"-report", "10.0.0.2:7000"}, 2, "file name"},
		{[]string{"-report", "r.json", "/run/a.sock"}, 2, "not a socket path"},
		{[]string{"-report", "/no/such/dir/r.json"}, 1, "no such file"},
		{[]string{"-pid", "12 34"}, 2, "one process id"},
		{[]string{"-pid", "1", "a:1"}, 2, "alone"},
		{[]string{"-serve", "7000"}, 2, "HOST:PORT"},
		{[]string{"-timeout", "5"}, 2, "-timeout"},
	} {
		var output bytes.Buffer
		if status := run(context.Background(), host{}, c.args, &output, &output); status != c.status || !strings.Contains(output.String(), c.text) {
			t.Errorf("%q: status %d and %q, want %d and %q", c.args, status, &output, c.status, c.text)
		}
	}
}

func TestNamesStayText(t *testing.T) {
	for _, name := range []string{"eth0", "", "a b", "it's", "$(echo x);`echo y`", "*"} {
		if out, err := exec.Command("sh", "-c", "printf %s "+quote(name)).Output(); err != nil || string(out) != name {
			t.Errorf("the shell read %q as %q (%v)", name, out, err)
		}
	}
	r := new(report)
	r.add(failure, "dial", "\x1b[2J", "one\nok  forged")
	if text := r.String(); strings.Contains(text, "\x1b") || strings.Contains(text, "\nok") {
		t.Errorf("control characters in %q", text)
	}
}

type corrupter struct{ io.Writer }

func (c corrupter) Write(b []byte) (int, error) {
	b = slices.Clone(b)
	b[len(b)-1]++
	return c.Writer.Write(b)
}

func TestTransferNoticesDamage(t *testing.T) {
	r, w := io.Pipe()
	if err := transfer(corrupter{w}, r); err == nil || !strings.Contains(err.Error(), "differ") {
		t.Errorf("a changed byte gave %v", err)
	}
	w.Close()
	if err := transfer(w, r); !errors.Is(err, io.EOF) {
		t.Errorf("an early end gave %v", err)
	}
}
