//go:build linux

package libibverbs

import (
	"fmt"
	"runtime"
	"sync"
	"syscall"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/ringlane/ringlane/verbs"
)

// A function is the address of a C function.
type function uintptr

// A library holds the functions that we call.
type library struct {
	errnoLocation, setenv                                  function
	getDeviceList, freeDeviceList, getDeviceName           function
	openDevice, closeDevice                                function
	queryDevice, queryPort, queryGIDTable                  function
	getAsyncEvent, ackAsyncEvent                           function
	allocPD, deallocPD, regMR, deregMR                     function
	createChannel, destroyChannel, getCQEvent, ackCQEvents function
	createCQ, destroyCQ, createAH, destroyAH               function
	createQP, destroyQP, modifyQP, queryQP                 function
	createSRQ, destroySRQ, modifySRQ, querySRQ             function
	attachMulticast, detachMulticast                       function
}

var systemLibrary = sync.OnceValues(func() (*library, error) { return load("libibverbs.so.1") })

func load(name string) (*library, error) {
	handle, err := purego.Dlopen(name, purego.RTLD_NOW)
	if err != nil {
		return nil, fmt.Errorf("%w: %w (install libibverbs1 and ibverbs-providers, or your system's rdma-core)", verbs.ErrNoProvider, err)
	}
	l := new(library)
	for symbol, f := range map[string]*function{
		"__errno_location": &l.errnoLocation, "setenv": &l.setenv,
		"ibv_get_device_list": &l.getDeviceList, "ibv_free_device_list": &l.freeDeviceList, "ibv_get_device_name": &l.getDeviceName,
		"ibv_open_device": &l.openDevice, "ibv_close_device": &l.closeDevice,
		"ibv_query_device": &l.queryDevice, "ibv_query_port": &l.queryPort, "_ibv_query_gid_table": &l.queryGIDTable,
		"ibv_get_async_event": &l.getAsyncEvent, "ibv_ack_async_event": &l.ackAsyncEvent,
		"ibv_alloc_pd": &l.allocPD, "ibv_dealloc_pd": &l.deallocPD, "ibv_reg_mr_iova2": &l.regMR, "ibv_dereg_mr": &l.deregMR,
		"ibv_create_comp_channel": &l.createChannel, "ibv_destroy_comp_channel": &l.destroyChannel,
		"ibv_get_cq_event": &l.getCQEvent, "ibv_ack_cq_events": &l.ackCQEvents,
		"ibv_create_cq": &l.createCQ, "ibv_destroy_cq": &l.destroyCQ, "ibv_create_ah": &l.createAH, "ibv_destroy_ah": &l.destroyAH,
		"ibv_create_qp": &l.createQP, "ibv_destroy_qp": &l.destroyQP, "ibv_modify_qp": &l.modifyQP, "ibv_query_qp": &l.queryQP,
		"ibv_create_srq": &l.createSRQ, "ibv_destroy_srq": &l.destroySRQ, "ibv_modify_srq": &l.modifySRQ, "ibv_query_srq": &l.querySRQ,
		"ibv_attach_mcast": &l.attachMulticast, "ibv_detach_mcast": &l.detachMulticast,
	} {
		address, err := purego.Dlsym(handle, symbol)
		if err != nil {
			return nil, fmt.Errorf("%w: %w (it takes rdma-core 32 or later)", verbs.ErrNoProvider, err)
		}
		*f = function(address)
	}
	// Without this the library frees nothing of a device that has been removed.
	// It changes the C library's environment, not the one that Go hands to children.
	variable, value := []byte("RDMAV_ALLOW_DISASSOC_DESTROY\x00"), []byte("1\x00")
	l.setenv.call(ref(&variable[0]), ref(&value[0]), 0)
	runtime.KeepAlive(variable)
	runtime.KeepAlive(value)
	return l, nil
}

// escape is never set. It only tells the compiler that ref's argument escapes.
var escape struct {
	on bool
	to unsafe.Pointer
}

// ref returns p's address for C, and makes the compiler put *p on the heap,
// where it does not move. The caller keeps *p alive until C is done with it.
func ref[T any](p *T) cptr {
	if escape.on {
		escape.to = unsafe.Pointer(p)
	}
	return cptr(unsafe.Pointer(p))
}

// at views memory that the library allocated.
func at[T any](address cptr) *T { return *(**T)(unsafe.Pointer(&address)) }

func goString(address cptr) string {
	var s []byte
	for ; *at[byte](address) != 0; address++ {
		s = append(s, *at[byte](address))
	}
	return string(s)
}

func (f function) call(args ...uintptr) uintptr {
	result, _, _ := purego.SyscallN(uintptr(f), args...)
	return result
}

// callErrno calls f and returns the errno that it left, or EINVAL if it left none.
func (l *library) callErrno(f function, args ...uintptr) (uintptr, syscall.Errno) {
	runtime.LockOSThread() // errno belongs to the thread
	defer runtime.UnlockOSThread()
	errno := at[int32](l.errnoLocation.call())
	*errno = 0
	result := f.call(args...)
	if *errno == 0 {
		return result, syscall.EINVAL
	}
	return result, syscall.Errno(*errno)
}

// create calls a function that returns an object, or NULL and errno.
func (l *library) create(f function, args ...uintptr) (cptr, error) {
	p, errno := l.callErrno(f, args...)
	if p == 0 {
		return 0, errno
	}
	return p, nil
}

// do calls a function that returns 0, or an errno of either sign, or -1 and errno.
func (l *library) do(f function, args ...uintptr) error {
	result, errno := l.callErrno(f, args...)
	if int32(result) == -1 {
		return errno
	}
	return errnoOf(result)
}

func errnoOf(result uintptr) error {
	if code := int32(result); code != 0 {
		return syscall.Errno(max(code, -code))
	}
	return nil
}

// A fastCall calls one function of the data path without allocating.
type fastCall struct {
	f    function
	args [3]uintptr
}

func (c *fastCall) call(a, b, d uintptr) uintptr {
	c.args = [3]uintptr{a, b, d}
	return c.f.call(c.args[:]...)
}
