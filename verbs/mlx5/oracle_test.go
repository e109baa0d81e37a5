//go:build linux && (amd64 || arm64)

package mlx5_test

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/fstest"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/verbs"
)

// oracleDir holds the compiled oracle and its sysfs tree, once a test has needed them.
var oracleDir string

func TestMain(m *testing.M) {
	defer func() { os.RemoveAll(oracleDir) }()
	m.Run()
}

// sysfs is enough for libibverbs to find a ConnectX-5 and its GIDs.
var sysfs = map[string]string{
	"class/infiniband_verbs/abi_version":                "6",
	"class/infiniband_verbs/uverbs0/abi_version":        "1",
	"class/infiniband_verbs/uverbs0/dev":                "231:192",
	"class/infiniband_verbs/uverbs0/ibdev":              "mlx5_0",
	"class/infiniband/mlx5_0/node_type":                 "1: CA",
	"class/infiniband/mlx5_0/device/modalias":           "pci:v000015B3d00001017sv000015B3sd00000007bc02sc07i00",
	"class/infiniband/mlx5_0/ports/1/gid_attrs/types/0": "IB/RoCE v1",
	"class/infiniband/mlx5_0/ports/1/gid_attrs/types/3": "RoCE v2",
}

var buildOracle = sync.OnceValue(func() (err error) {
	if oracleDir, err = os.MkdirTemp("", "mlx5-oracle"); err != nil {
		return err
	}
	tree := fstest.MapFS{}
	for name, line := range sysfs {
		tree[name] = &fstest.MapFile{Data: []byte(line + "\n")}
	}
	if err := os.CopyFS(oracleDir, tree); err != nil {
		return err
	}
	out, err := exec.Command("cc", "-O2", "-Wall", "-rdynamic", "-o", filepath.Join(oracleDir, "oracle"),
		"testdata/oracle/commands.c", "testdata/oracle/node.c", "-libverbs").CombinedOutput()
	if err != nil {
		return fmt.Errorf("compile the oracle: %w\n%s", err, out)
	}
	return nil
})

// An oracle is a process that runs the system's libmlx5 on a fake device.
// testdata/oracle/oracle.h describes the protocol.
type oracle struct {
	*fake
	t       testing.TB
	pid     int
	in      io.Writer
	out     *bufio.Reader
	stop    func() string // ends the process and returns its standard error
	payload uint64        // the address of its copy of inlineSource
}

// inlineSource is where all inline data comes from.
var inlineSource = func() []byte {
	b := make([]byte, 4096)
	for i := range b {
		b[i] = byte(i%251 + i/251)
	}
	return b
}()

func startOracle(t testing.TB, env ...string) *oracle {
	t.Helper()
	proctest.NeedTool(t, "cc", "gcc")
	if _, err := os.Stat("/usr/include/infiniband/verbs.h"); err != nil {
		proctest.Missing(t, "infiniband/verbs.h", "libibverbs-dev")
	}
	if _, err := os.Stat("/etc/libibverbs.d/mlx5.driver"); err != nil {
		proctest.Missing(t, "libmlx5", "ibverbs-providers")
	}
	check(t, buildOracle())

	cmd := exec.Command(filepath.Join(oracleDir, "oracle"))
	cmd.Env = append([]string{"SYSFS_PATH=" + oracleDir, "MLX5_SCATTER_TO_CQE=0"}, env...)
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	in, err1 := cmd.StdinPipe()
	out, err2 := cmd.StdoutPipe()
	check(t, errors.Join(err1, err2))
	check(t, cmd.Start())
	o := &oracle{t: t, pid: cmd.Process.Pid, in: in, out: bufio.NewReader(out), stop: sync.OnceValue(func() string {
		in.Close()
		return fmt.Sprintf("%v\n%s", cmd.Wait(), stderr.Bytes()[max(stderr.Len()-1000, 0):])
	})}
	t.Cleanup(func() { o.stop() })

	_, hello := o.call("hello")
	mem, err := os.OpenFile(fmt.Sprintf("/proc/%d/mem", o.pid), os.O_RDWR, 0)
	check(t, err)
	t.Cleanup(func() { mem.Close() })
	o.fake = newFake(mem)
	o.asyncFD, o.channelFD, o.payload = uint32(hello[0]), uint32(hello[1]), hello[2]
	o.write(o.payload, inlineSource)
	return o
}

// call runs a command, and serves the library's calls to the kernel meanwhile.
func (o *oracle) call(name string, args ...uint64) (syscall.Errno, []uint64) {
	line := []byte(name)
	for _, a := range args {
		line = strconv.AppendUint(append(line, ' '), a, 10)
	}
	fmt.Fprintf(o.in, "%s\n", line)
	for {
		text, err := o.out.ReadString('\n')
		if err != nil {
			o.t.Fatalf("the oracle ended during %s: %s", name, o.stop())
		}
		words := strings.Fields(text)
		numbers := make([]uint64, len(words)-1)
		for i := range numbers {
			if numbers[i], err = strconv.ParseUint(words[i+1], 10, 64); err != nil {
				o.t.Fatalf("the oracle said %q", text)
			}
		}
		switch words[0] {
		case "ok":
			return syscall.Errno(numbers[0]), numbers[1:]
		case "mmap":
			o.mapped(int64(numbers[0]), numbers[1])
		case "ioctl":
			var errno syscall.Errno
			errors.As(o.ioctl(numbers[0]), &errno)
			fmt.Fprintf(o.in, "errno %d\n", errno)
		}
	}
}

// ioctl unpacks a uverbs ioctl as the kernel would, and passes it to the fake.
func (o *oracle) ioctl(addr uint64) (err error) {
	const headerSize, attrSize, dataOffset = 24, 16, 8
	header := abi.Decode[abi.IoctlHdr](o.read(addr, headerSize))
	invoke := header.ObjectID == abi.UVERBS_OBJECT_DEVICE && header.MethodID == abi.UVERBS_METHOD_INVOKE_WRITE
	if !invoke && uint32(header.ObjectID)<<16|uint32(header.MethodID) != opAllocUAR {
		return syscall.EPROTONOSUPPORT
	}
	attrs := make([]kernel.Attr, header.NumAttrs)
	targets := make([]uint64, len(attrs)) // where each output goes
	buffers := map[uint16][]byte{}
	for i := range attrs {
		place := addr + headerSize + attrSize*uint64(i)
		a := abi.Decode[abi.Attr](o.read(place, attrSize))
		output := a.AttrID == abi.UVERBS_ATTR_CORE_OUT || a.AttrID == abi.UVERBS_ATTR_UHW_OUT
		if !invoke {
			output = a.AttrID != abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE
		}
		attrs[i].ID = a.AttrID
		switch {
		case a.Len == 0:
			targets[i] = place + dataOffset
		case output:
			attrs[i].Out, targets[i] = make([]byte, a.Len), a.Data
			buffers[a.AttrID] = attrs[i].Out
		case a.Len <= 8:
			attrs[i].In = abi.Bytes(&a.Data)[:a.Len]
			buffers[a.AttrID] = attrs[i].In
		default:
			attrs[i].In = o.read(a.Data, int(a.Len))
			buffers[a.AttrID] = attrs[i].In
		}
	}
	if invoke {
		op := abi.Decode[uint32](buffers[abi.UVERBS_ATTR_WRITE_CMD])
		if op == abi.IB_USER_VERBS_CMD_QUERY_DEVICE && buffers[abi.UVERBS_ATTR_CORE_OUT] == nil {
			return syscall.ENOSPC // how libibverbs asks whether the kernel takes commands this way
		}
		err = o.Command(op, buffers[abi.UVERBS_ATTR_CORE_IN], buffers[abi.UVERBS_ATTR_CORE_OUT],
			buffers[abi.UVERBS_ATTR_UHW_IN], buffers[abi.UVERBS_ATTR_UHW_OUT])
	} else {
		err = o.Method(header.ObjectID, header.MethodID, attrs)
	}
	for i, a := range attrs {
		if a.Out != nil {
			o.write(targets[i], a.Out)
		} else if a.In == nil {
			o.write(targets[i], abi.Bytes(&a.Handle))
		}
	}
	return err
}

// The rest spells the arguments of package verbs for the oracle.

func number[T ~int | ~uint8 | ~uint16 | ~uint32](values ...T) (args []uint64) {
	for _, v := range values {
		args = append(args, uint64(v))
	}
	return args
}

func bit(b bool) uint64 {
	if b {
		return 1
	}
	return 0
}

func capArgs(c verbs.QPCap) []uint64 {
	return number(c.MaxSendWR, c.MaxRecvWR, c.MaxSendSGE, c.MaxRecvSGE, c.MaxInline)
}

func pathArgs(a verbs.AHAttr) []uint64 {
	return []uint64{
		uint64(a.Port), uint64(a.DLID), uint64(a.SL), uint64(a.PathBits), uint64(a.StaticRate), bit(a.Global), uint64(a.SGIDIndex),
		uint64(a.FlowLabel), uint64(a.HopLimit), uint64(a.TrafficClass), be.Uint64(a.DGID[:]), be.Uint64(a.DGID[8:]),
	}
}

func attrArgs(a verbs.QPAttr) []uint64 {
	return append([]uint64{
		uint64(a.State), uint64(a.Port), uint64(a.PKeyIndex), uint64(a.QKey), uint64(a.Access), uint64(a.PathMTU), uint64(a.DestQPN),
		uint64(a.RecvPSN), uint64(a.SendPSN), uint64(a.ResponderResources), uint64(a.InitiatorDepth), uint64(a.MinRNRTimer),
		uint64(a.Timeout), uint64(a.RetryCount), uint64(a.RNRRetry),
	}, pathArgs(a.Path)...)
}

func appendList(args []uint64, sgl ...verbs.SGE) []uint64 {
	args = append(args, uint64(len(sgl)))
	for _, e := range sgl {
		args = append(args, e.Addr, uint64(e.Length), uint64(e.LKey))
	}
	return args
}

// appendSends needs the oracle's name for each destination, and inline data from inlineSource.
func (o *oracle) appendSends(args []uint64, wrs []verbs.SendWR, nameOf func(verbs.Dest) uint64) []uint64 {
	const sendInline = 8
	args = append(args, uint64(len(wrs)))
	for _, wr := range wrs {
		flags, sgl := uint64(wr.Flags), wr.SGL
		if len(wr.Inline) > 0 {
			flags |= sendInline
			sgl = []verbs.SGE{{Addr: o.payload + addressOf(wr.Inline) - addressOf(inlineSource), Length: uint32(len(wr.Inline))}}
		}
		args = append(args, wr.ID, uint64(wr.Op), flags, uint64(wr.Imm), wr.RemoteAddr, uint64(wr.RKey), wr.CompareAdd, wr.Swap,
			nameOf(wr.Dest), uint64(wr.Dest.QPN), uint64(wr.Dest.QKey))
		args = appendList(args, sgl...)
	}
	return args
}

func parseCompletions(results []uint64) []verbs.WC {
	wcs := []verbs.WC{}
	for r := results; len(r) > 0; r = r[13:] {
		wcs = append(wcs, verbs.WC{
			ID: r[0], Status: verbs.Status(r[1]), Op: verbs.WCOp(r[2]), VendorErr: uint32(r[3]), Len: uint32(r[4]), Imm: uint32(r[5]),
			QPN: uint32(r[6]), SrcQPN: uint32(r[7]), Flags: verbs.WCFlags(r[8]), PKeyIndex: uint16(r[9]), SLID: uint16(r[10]),
			SL: uint8(r[11]), PathBits: uint8(r[12]),
		})
	}
	return wcs
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
