//go:build linux

package provider

import "fmt"

// A Status is the outcome of a work request. As an error it gives its name and
// usual cause. The values are the kernel's.
type Status uint8 //nolint:errname // success is a status too

// The outcomes of a work request. On RC, any but Success puts the queue pair in StateError.
//
//nolint:errname // statuses keep the names that the specification gives them
const (
	Success              Status = 0
	LocalLengthError     Status = 1
	LocalQPError         Status = 2
	LocalProtectionError Status = 4
	Flushed              Status = 5
	WindowBindError      Status = 6
	BadResponse          Status = 7
	LocalAccessError     Status = 8
	RemoteInvalidRequest Status = 9
	RemoteAccessError    Status = 10
	RemoteOperationError Status = 11
	RetryExceeded        Status = 12
	RNRRetryExceeded     Status = 13
	RemoteAborted        Status = 16
	FatalError           Status = 19
	ResponseTimeout      Status = 20
	GeneralError         Status = 21
)

var statuses = map[Status]struct{ name, cause string }{
	Success:              {"success", "the request was carried out"},
	LocalLengthError:     {"local length error", "the message is larger than the receive buffer or the port's limit"},
	LocalQPError:         {"local QP operation error", "the request does not suit this queue pair, or a message overran its receive buffer"},
	LocalProtectionError: {"local protection error", "a local buffer is outside its memory region, or the region is closed, of another PD, or lacks LocalWrite"},
	Flushed:              {"work request flushed", "the queue pair is in the error state; an earlier completion or event has the reason"},
	WindowBindError:      {"memory window bind error", "the region does not allow the window's access"},
	BadResponse:          {"bad response", "the peer answered with an unexpected operation"},
	LocalAccessError:     {"local access error", "the peer's write with immediate data named memory that it may not write"},
	RemoteInvalidRequest: {"remote invalid request", "the peer's queue pair does not allow the operation, its receive buffer is too small, or it has too few responder resources"},
	RemoteAccessError:    {"remote access error", "the remote key is wrong, the range is outside the peer's region, or the region lacks the remote access flag"},
	RemoteOperationError: {"remote operation error", "the peer could not use its receive buffer; its own completion has the reason"},
	RetryExceeded:        {"transport retries exceeded", "the peer is gone or unreachable, its queue pair is not ready, or the two disagree on GID, MTU or sequence numbers"},
	RNRRetryExceeded:     {"receiver-not-ready retries exceeded", "the peer has no receive posted"},
	RemoteAborted:        {"remote abort", "the peer gave up the operation"},
	FatalError:           {"fatal error", "the device failed; see the kernel log"},
	ResponseTimeout:      {"response timeout", "the peer did not answer in time"},
	GeneralError:         {"general error", "the device gave no detail; see VendorErr and the kernel log"},
}

// Name returns the status's short name, such as "remote access error".
func (s Status) Name() string {
	if text, ok := statuses[s]; ok {
		return text.name
	}
	return fmt.Sprintf("status %d", uint8(s))
}

// Cause returns what usually leads to the status.
func (s Status) Cause() string {
	if text, ok := statuses[s]; ok {
		return text.cause
	}
	return statuses[GeneralError].cause
}

func (s Status) Error() string { return s.Name() + " (" + s.Cause() + ")" }
